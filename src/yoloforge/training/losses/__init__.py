"""A loss for each head."""
