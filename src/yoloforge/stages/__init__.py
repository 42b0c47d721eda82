"""The DVC stages: each reads its inputs, calls the library and writes its outputs."""

import gc

gc.set_threshold(100_000)  # as `run_program` does, but before PyTorch loads, which saves a second
