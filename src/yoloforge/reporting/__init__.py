"""MLflow, FiftyOne, plots and the HTML report."""
