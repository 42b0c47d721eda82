"""Times a trained ultralytics model as ONNX, from file to boxes. It runs in their environment."""

import json
import statistics
import sys
import time
from pathlib import Path

from ultralytics import YOLO


def main(weights: str, height_and_width: list[int], files: list[str], out: str) -> None:
    exported = Path(weights).with_suffix(".onnx")
    if not exported.exists():
        YOLO(weights).export(format="onnx", imgsz=height_and_width)
    peer, rows = YOLO(exported, task="detect"), []
    options = {"imgsz": height_and_width, "verbose": False}
    for file in files:
        found = peer(file, conf=0.001, **options)[0].boxes
        columns = found.xyxy.tolist(), found.conf.tolist(), found.cls.tolist()
        for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
            row = {"image_id": int(Path(file).stem), "category_id": int(label), "score": score}
            rows.append(row | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    times, in_network = [], []
    for file in 3 * files:
        began = time.perf_counter()
        (result,) = peer(file, conf=0.25, **options)
        times.append(1000 * (time.perf_counter() - began))
        in_network.append(result.speed["inference"])
    medians = {"ms": statistics.median(times), "network_ms": statistics.median(in_network)}
    Path(out).write_text(json.dumps({**medians, "detections": rows}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
