"""The settings of params.yaml: their schema, loading, cross-checks and search space."""
