"""Writes, checks and measures the deployable files: safetensors, ONNX and INT8."""
