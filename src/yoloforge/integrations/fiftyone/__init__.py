"""Shows the project in FiftyOne. Import its modules only once its database is up."""
