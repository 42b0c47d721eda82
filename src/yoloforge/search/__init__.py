"""The best model for this data and this budget: candidates, successive halving, and the verdict."""
