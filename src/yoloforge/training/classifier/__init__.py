"""Pretrains a backbone as an image classifier."""
