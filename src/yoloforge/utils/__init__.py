"""Plumbing that knows nothing of detection: the console, files and processes."""
