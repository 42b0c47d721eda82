"""The deployable files, safetensors, ONNX and INT8, and their checks and measurements."""
