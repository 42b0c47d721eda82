"""A fused network as an ONNX file that says how it is used, with or without NMS."""

import json
from pathlib import Path

import numpy as np
import onnx

from yoloforge.config.catalogue import coarsest_stride
from yoloforge.config.schema import ExportParams
from yoloforge.export.constant_folding import fold_constants
from yoloforge.export.tracing import LAST_OPSET, trace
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
    """Return the ONNX graph of a network and its decoder, for its usual input and any batch."""
    model = trace(InferenceModel(network), network.spec.input_size, min(opset, LAST_OPSET))
    fold_constants(model)
    if opset > LAST_OPSET:
        model = onnx.version_converter.convert_version(model, opset)
        model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    return model


def save_onnx(graph: onnx.ModelProto, spec: ModelSpec, path: Path, *, nms: bool = False) -> None:
    """Write a graph with metadata that says how to use it, and with `nms` a third output."""
    model = onnx.ModelProto()
    model.CopyFrom(graph)
    if nms:
        tail = _nms_graph(spec)
        model.graph.node.extend(tail.node)
        model.graph.initializer.extend(tail.initializer)
        model.graph.output.extend(tail.output)
    metadata = {
        "classes": spec.classes,
        "input_size": dict(zip(("width", "height"), spec.input_size, strict=True)),
        "stride": coarsest_stride(spec.name),
        "preprocessing": _PREPROCESSING,
        "confidence": spec.confidence,
        "nms_iou": NMS_IOU,
        "max_detections": spec.max_detections,
    }
    texts = {key: json.dumps(value) for key, value in metadata.items()}
    onnx.helper.set_model_props(model, texts | spec.to_metadata())
    onnx.save(model, path)


def _nms_graph(spec: ModelSpec) -> onnx.GraphProto:
    """Return the nodes that add the output `detections` to `boxes` and `scores`.

    It has rows of x1, y1, x2, y2, score and class, highest score first, and then rows of zeros.
    """
    most = spec.max_detections
    # NonMaxSuppression keeps only scores above its threshold, and we keep equal ones too.
    below = np.nextafter(np.float32(spec.confidence), np.float32(0))
    graph = onnx.parser.parse_graph(f"""
        nms (boxes, scores) => (float[batch, {most}, 6] detections)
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
