"""Reading, auditing, splitting and storing datasets."""
