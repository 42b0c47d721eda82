"""A project folder: its paths, stages, template, fingerprints and upgrades."""
