"""Trains one peer, and writes its times and detections. It runs in their environment.

Each gets every core, cached images, a nominal batch equal to the real one, and no validation but
the last. The rest is as it comes.
"""

import json
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnxruntime
import torch
from onnx import numpy_helper
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor

CONFIDENCE = 0.001


@dataclass(frozen=True)
class Order:
    model: str
    data: str
    """The dataset's YAML. Each image is named by its id."""
    classes: int
    side: int
    start: str
    """YOLOX-nano's ONNX file."""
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


@torch.no_grad()
def load_yolox(model: torch.nn.Module, file: str, images: torch.Tensor) -> None:
    """Give LibreYOLO's YOLOX the file's weights, and check that it gives the file's outputs.

    As in yoloforge, batch norm gets the statistics of a few training images, and the filters get
    one length, with no change to what the network computes.
    """
    graph = onnx.load(file).graph
    values = {t.name: torch.tensor(numpy_helper.to_array(t)) for t in graph.initializer}
    convs = ([values[name] for name in n.input[1:]] for n in graph.node if n.op_type == "Conv")
    for_next_norm = []

    def load(layer: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        if isinstance(layer, torch.nn.BatchNorm2d):
            lengths, bias = for_next_norm.pop()
            variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
            layer.running_var.copy_(variance)
            layer.running_mean.copy_(mean)
            layer.weight.copy_(lengths * (variance + layer.eps).sqrt())
            layer.bias.copy_(bias + lengths * mean)
            return
        kernel, bias = next(convs)
        layer.weight.copy_(kernel.view_as(layer.weight))
        if layer.bias is None:
            lengths = kernel.flatten(1).norm(dim=1).clamp(min=1e-6)
            layer.weight.div_(lengths[:, None, None, None])
            for_next_norm.append((lengths, bias))
        else:
            layer.bias.copy_(bias)

    layers = [m for m in model.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.BatchNorm2d)]
    hooks = [layer.register_forward_pre_hook(load) for layer in layers]
    scores = torch.cat([level[0].flatten(1).T for level in model.eval()(images)])[:, 4:]
    for hook in hooks:
        hook.remove()
    (expected,) = onnxruntime.InferenceSession(file).run(None, {"images": images[:1].numpy()})[0]
    assert abs(scores.numpy() - expected[:, 4:]).max() < 0.001


class LibreYolo:
    def __init__(self, order: Order) -> None:
        from libreyolo import LibreYOLOX

        coco = LibreYOLOX(size="n", device="cpu").model
        files = sorted((Path(order.data).parent / "images/train").iterdir())
        sample = (Image.open(file).convert("RGB") for file in files[:: len(files) // 16 + 1])
        images = torch.stack([pil_to_tensor(image.resize((416, 416))) for image in sample])
        load_yolox(coco, order.start, images.flip(1).float())
        self.order = order
        self.peer = LibreYOLOX(coco.state_dict(), size="n")
        self.first_kernel = next(coco.parameters()).detach().flatten().clone()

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
        trained = next(self.peer.model.parameters()).detach().flatten().cpu()
        assert torch.cosine_similarity(trained, self.first_kernel, 0) > 0.3, "it lost its start"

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
    trainer, epoch_ends = (LibreYolo if order.model == "yolox" else Ultralytics)(order), []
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
