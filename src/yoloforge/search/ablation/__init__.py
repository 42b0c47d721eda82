"""Named variants of a project, each trained with several seeds, and compared."""
