"""Anchors, augmentation, assignment, the loss, the step and the loop."""
