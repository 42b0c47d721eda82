"""Runs training jobs on Ray Train and Ray Tune, on this machine or a cluster."""
