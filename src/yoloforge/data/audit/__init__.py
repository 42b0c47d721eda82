"""Checks a dataset: scans its images, repairs its boxes and finds its duplicates."""
