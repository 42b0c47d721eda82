"""The device that one process trains on."""

import os

import torch


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def make_reproducible(device: torch.device) -> None:
    if device.type == "cuda":  # its fastest kernels add up in whatever order threads finish
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
