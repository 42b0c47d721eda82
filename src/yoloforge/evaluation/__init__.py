"""The evaluation of detections: matching, COCO scores, intervals, error causes and label issues."""
