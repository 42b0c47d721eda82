"""A fused network as an ONNX file that says how it is used, with or without suppression."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxscript  # noqa: F401  (PyTorch exports through it, so the fingerprint must see it)
import torch

from yoloforge.config.catalogue import coarsest_stride
from yoloforge.config.schema import ExportParams
from yoloforge.inference.postprocessing import NMS_IOU
from yoloforge.models.network import InferenceModel, Network
from yoloforge.models.spec import ModelSpec
from yoloforge.structures.window import FILL

_PREPROCESSING = {
    "colour": "RGB",
    "layout": "NCHW",
    "resize": "to fit, in proportion: the mean of whole blocks of pixels, then bilinear",
    "place": "centre",
    "pad_value": FILL,
    "divide_by": 255,
}


def graph_of(network: Network, opset: int = ExportParams.opset) -> onnx.ModelProto:
    width, height = network.spec.input_size
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = torch.onnx.export(
            InferenceModel(network),
            (torch.zeros(2, 3, height, width),),
            input_names=["images"],
            output_names=["boxes", "scores"],
            dynamic_shapes=({0: "batch"},),
            opset_version=opset,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return model


def save_onnx(graph: onnx.ModelProto, spec: ModelSpec, path: Path, *, nms: bool = False) -> None:
    (model := onnx.ModelProto()).CopyFrom(graph)
    if nms:
        tail = _nms_graph(spec)
        model.graph.node.extend(tail.node)
        model.graph.initializer.extend(tail.initializer)
        model.graph.output.extend(tail.output)
    facts = {
        "classes": spec.classes,
        "input_size": dict(zip(("width", "height"), spec.input_size, strict=True)),
        "stride": coarsest_stride(spec.name),
        "preprocessing": _PREPROCESSING,
        "confidence": spec.confidence,
        "nms_iou": NMS_IOU,
        "max_detections": spec.max_detections,
    }
    texts = {key: json.dumps(value) for key, value in facts.items()}
    onnx.helper.set_model_props(model, texts | spec.to_metadata())
    onnx.save(model, path)


def _nms_graph(spec: ModelSpec) -> onnx.GraphProto:
    """Gives rows of x1, y1, x2, y2, score and class, surest first, and then rows of zeros."""
    most = spec.max_detections
    below = np.nextafter(np.float32(spec.confidence), np.float32(0))  # ONNX keeps what is above
    graph = onnx.parser.parse_graph(f"""
        suppression (boxes, scores) => (float[batch, {most}, 6] detections)
        <
            int64[1] most = {{{most}}}, int64[4] room = {{0, 0, 0, {most}}},
            float[1] iou = {{{NMS_IOU}}}, float[1] below = {{{below:.12f}}}, float zero = {{0}},
            int64[2] flat = {{0, -1}}, int64[1] last = {{2}}
        >
        {{
            by_class = Transpose <perm = [0, 2, 1]> (scores)
            kept = NonMaxSuppression (boxes, by_class, most, iou, below)
            kept_scores = GatherND (by_class, kept)
            blank = Mul (by_class, zero)
            survivors = ScatterND (blank, kept, kept_scores)
            by_image = Reshape (survivors, flat)
            enough = Pad (by_image, room)
            top_scores, top_places = TopK (enough, most)
            score = Unsqueeze (top_scores, last)
            place = Unsqueeze (top_places, last)
            slots = Shape <start = 1, end = 2> (scores)
            slot = Mod (place, slots)
            box = GatherND <batch_dims = 1> (boxes, slot)
            class_number = Div (place, slots)
            label = Cast <to = 1> (class_number)
            rows = Concat <axis = 2> (box, score, label)
            is_found = Sign (score)
            detections = Mul (rows, is_found)
        }}
    """)
    return onnx.compose.add_prefix_graph(graph, "nms.", rename_inputs=False, rename_outputs=False)
