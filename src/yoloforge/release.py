"""The release's number. It stands alone, so that an upgrade reruns no stage for its sake."""

__version__ = "0.1.0"
