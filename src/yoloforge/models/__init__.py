"""The networks: layers, families, heads, decoders, assigners, losses and model files."""
