"""The one way in which a model is loaded in ONNX Runtime on the CPU."""

import onnxruntime


def cpu_session(model: bytes, *, optimised: bool = True) -> onnxruntime.InferenceSession:
    """Load a serialised ONNX model in ONNX Runtime, which then logs nothing by itself."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
