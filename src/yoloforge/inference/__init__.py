"""Detection with an exported model. For an ONNX file it imports no PyTorch."""
