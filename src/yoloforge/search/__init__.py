"""Hyperparameter search under a budget, by successive halving, and ablations."""
