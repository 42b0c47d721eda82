"""Records runs and models in MLflow."""
