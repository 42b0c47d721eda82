"""A dataset's files as the user keeps them: folders, archives and split names."""
