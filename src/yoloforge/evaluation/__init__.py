"""From network outputs to detections, scores and verdicts."""
