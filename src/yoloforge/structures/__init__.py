"""The types that all layers share: boxes, targets, detections and windows."""
