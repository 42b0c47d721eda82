"""Runs a trained ultralytics model as ONNX, from file to boxes. It runs in their environment.

It writes its detections, and then for each line that it reads, the times of one pass.
"""

import json
import statistics
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import TextIO


def main(answers: TextIO, weights: str, height_and_width: list[int], files: list[str]) -> None:
    from ultralytics import YOLO

    exported = YOLO(weights).export(format="onnx", imgsz=height_and_width)
    peer, rows = YOLO(exported, task="detect"), []
    options = {"imgsz": height_and_width, "verbose": False}
    for file in files:
        found = peer(file, conf=0.001, **options)[0].boxes
        columns = found.xyxy.tolist(), found.conf.tolist(), found.cls.tolist()
        for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
            row = {"image_id": int(Path(file).stem), "category_id": int(label), "score": score}
            rows.append(row | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    print(json.dumps(rows), file=answers, flush=True)

    for confidence in map(float, sys.stdin):
        whole, in_network = [], []
        for file in files:
            began = time.perf_counter()
            (result,) = peer(file, conf=confidence, **options)
            whole.append(1000 * (time.perf_counter() - began))
            in_network.append(result.speed["inference"])
        print(list(map(statistics.median, (in_network, whole))), file=answers, flush=True)


if __name__ == "__main__":
    pipe = sys.stdout
    with redirect_stdout(sys.stderr):
        main(pipe, **json.loads(sys.argv[1]))
