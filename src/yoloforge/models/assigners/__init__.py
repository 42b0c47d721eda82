"""Label assignment: which slots must predict which box, for a whole batch at a fixed shape."""
