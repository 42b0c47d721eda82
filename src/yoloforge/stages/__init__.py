"""The DVC stages: each reads its inputs, calls the library and writes its outputs."""
