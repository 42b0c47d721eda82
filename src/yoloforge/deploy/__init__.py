"""Exporting a trained model, and running the exported one."""
