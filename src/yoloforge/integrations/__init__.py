"""The edges: Ray, MLflow and FiftyOne. No other package imports them."""
