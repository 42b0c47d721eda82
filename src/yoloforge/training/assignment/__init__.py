"""Label assignment: which slots must predict which box, for a whole batch and at a fixed shape."""
