"""Trains one peer from scratch, and writes its times and detections. It runs in their environment.

Each gets every core, cached images, a nominal batch equal to the real one, and no validation but
the last. The rest is as it comes.
"""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

CONFIDENCE = 0.001


@dataclass(frozen=True)
class Order:
    model: str
    data: str
    """The dataset's YAML. Each image is named by its id."""
    classes: int
    side: int
    batch: int
    epochs: int
    splits: list[str]
    """To detect in, once the clock has stopped."""
    out: str


def use_every_core(_: object = None) -> None:
    torch.set_num_threads(len(os.sched_getaffinity(0)))


class Ultralytics:
    def __init__(self, order: Order) -> None:
        from ultralytics import YOLO, settings

        settings.update(sync=False)
        self.order, self.peer = order, YOLO(f"{order.model}.yaml")
        self.common = {"data": order.data, "imgsz": order.side, "batch": order.batch}
        self.common |= {"plots": False, "project": order.out, "exist_ok": True}

    def train(self, epoch_ends: list[float]) -> None:
        self.peer.add_callback("on_train_start", use_every_core)  # it would leave one idle
        self.peer.add_callback("on_train_epoch_end", lambda _: epoch_ends.append(time.time()))
        self.peer.train(
            **self.common,
            epochs=self.order.epochs,
            nbs=self.order.batch,
            cache="ram",
            val=False,
            save=False,  # but for the last epoch
            pretrained=False,
        )

    def detect(self, split: str) -> list[dict]:
        """With its validator, which scores higher than its predictor. It counts classes from 1."""
        done = self.peer.val(**self.common, split=split, name=split, save_json=True)
        file = Path(done.save_dir) / "predictions.json"
        rows = json.loads(file.read_text()) if file.exists() else []
        return [row | {"category_id": row["category_id"] - 1} for row in rows]


class LibreYolo:
    def __init__(self, order: Order) -> None:
        from libreyolo import LibreYOLO7

        self.order, self.peer = order, LibreYOLO7(nb_classes=order.classes)

    def train(self, epoch_ends: list[float]) -> None:
        order = self.order
        use_every_core()
        self.peer.train(
            order.data,
            epochs=order.epochs,
            imgsz=order.side,
            batch=order.batch,
            cache="ram",
            workers=len(os.sched_getaffinity(0)) if torch.cuda.is_available() else 0,
            eval_interval=order.epochs,
            # Its own 3 and 15 would fill a short run.
            warmup_epochs=min(3, order.epochs // 4),
            no_aug_epochs=min(15, order.epochs // 4),
            project=order.out,
            exist_ok=True,
            callbacks=lambda _: epoch_ends.append(time.time()),
        )

    def detect(self, split: str) -> list[dict]:
        rows = []
        for image in sorted((Path(self.order.data).parent / "images" / split).glob("*.jpg")):
            found = self.peer(str(image), conf=CONFIDENCE, iou=0.65, imgsz=self.order.side).boxes
            columns = found.xyxy.tolist(), found.conf.tolist(), found.cls.tolist()
            for (x1, y1, x2, y2), score, label in zip(*columns, strict=True):
                row = {"image_id": int(image.stem), "category_id": int(label), "score": score}
                rows.append(row | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
        return rows


def main(order: Order) -> None:
    trainer, epoch_ends = (LibreYolo if order.model == "yolov7" else Ultralytics)(order), []
    trainer.train(epoch_ends)
    result = {
        "ended": time.time(),
        "epoch_ends": epoch_ends,
        "parameters": sum(p.numel() for p in trainer.peer.model.parameters()),
        "detections": {split: trainer.detect(split) for split in order.splits},
    }
    (Path(order.out) / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Order(**json.loads(sys.argv[1])))
