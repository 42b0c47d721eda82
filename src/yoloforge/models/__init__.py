"""The networks: their blocks, sizes, folding and files."""
