"""Weights from elsewhere: reading them safely, and carrying them into a new network."""
