"""Reads other projects' weights safely, and carries weights into a new network."""
