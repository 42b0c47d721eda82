"""The YOLOv7 networks: their blocks, sizes, folding and files."""
