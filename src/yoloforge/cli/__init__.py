"""The `yoloforge` command."""
