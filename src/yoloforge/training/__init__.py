"""Trains a network: the job, the loop, the step, checkpoints and validation."""
