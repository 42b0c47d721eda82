"""The project's viewer, in FiftyOne. Import its modules only once its database is up."""
