"""One loss for each kind of head."""
