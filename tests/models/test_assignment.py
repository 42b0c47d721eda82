"""Each assigner against a plain loop over every box and every slot."""

import math
import statistics
import sys

import pytest
import torch
from support import PAIRINGS, REPOSITORY, pad, random_targets, run, small_spec

from yoloforge.config.catalogue import ASSIGNERS_OF
from yoloforge.models.assigners import matches as matches_module
from yoloforge.models.assigners.matches import unmatched
from yoloforge.models.decoders import AnchorFreeDecoder
from yoloforge.models.families.yolov7 import Yolov7Decoder
from yoloforge.models.families.yolox import YoloxDecoder
from yoloforge.models.losses.base import ASSIGNERS
from yoloforge.models.network import build_decoder
from yoloforge.structures.boxes import complete_iou, iou

WIDTH, HEIGHT = 192, 128
STRIDES = (8, 16, 32)


class Plain:
    """The assigners as loops over one image.

    Each gives a list of (slot, box), or for task-aligned of (slot, box, soft target).
    """

    def __init__(self, decoder, logits, targets, image, coarse, top_k):
        self.coarse = coarse
        self.top_k = top_k
        self.slots = list(enumerate(torch.cat(decoder.priors(), 1).tolist()))
        self.logits = logits[image]
        self.pred_boxes = decoder.boxes(self.logits)
        self.boxes = {
            index: targets.boxes[image, index].tolist()
            for index in targets.valid[image].nonzero().flatten().tolist()
        }
        self.classes = targets.classes[image].tolist()

    def candidates(self, box, rescue=False):
        x1, y1, x2, y2 = self.boxes[box]
        width, height = x2 - x1, y2 - y1
        fit = {
            (w, h): min(w / width, width / w, h / height, height / h)
            for _, (*_, w, h) in self.slots
        }
        found = []
        for slot, (column, row, stride, w, h) in self.slots:
            x, y = (x1 + x2) / 2 / stride, (y1 + y2) / 2 / stride
            cells = {(int(x), int(y))}
            for at, end, (dx, dy) in ((x, WIDTH / stride, (1, 0)), (y, HEIGHT / stride, (0, 1))):
                if at > 1 and (self.coarse or at % 1 < 0.5):
                    cells.add((int(x) - dx, int(y) - dy))
                if end - at > 1 and (self.coarse or at % 1 > 0.5):
                    cells.add((int(x) + dx, int(y) + dy))
            fits = fit[w, h] > 1 / 4 or (rescue and fit[w, h] == max(fit.values()))
            if fits and (column, row) in cells:
                found.append(slot)
        return found

    def overlap(self, box, slot, measure=iou):
        return measure(self.pred_boxes[slot], torch.tensor(self.boxes[box])).item()

    def cost(self, box, slot):
        probs = (self.logits[slot, 5:].sigmoid() * self.logits[slot, 4].sigmoid()).sqrt().tolist()
        chances = [p if k == self.classes[box] else 1 - p for k, p in enumerate(probs)]
        return -3 * math.log(self.overlap(box, slot) + 1e-8) - sum(map(math.log, chances))

    def dynamic_k(self, box, slots):
        """Return the positions in `slots` of the box's cheapest candidates."""
        count = max(1, int(sum(sorted(self.overlap(box, slot) for slot in slots)[-self.top_k :])))
        return sorted(range(len(slots)), key=lambda entry: self.cost(box, slots[entry]))[:count]

    @staticmethod
    def to_lowest(costs):
        winners = {}
        for _, box, slot in sorted(costs):
            winners.setdefault(slot, box)
        return list(winners.items())

    def static(self):
        return [(slot, box) for box in self.boxes for slot in self.candidates(box)]

    def simota(self):
        return self.cheapest_among({box: self.candidates(box, rescue=True) for box in self.boxes})

    def simota_points(self):
        return self.cheapest_among({box: self.points_inside(box) for box in self.boxes})

    def cheapest_among(self, candidates):
        costs = []
        for box, own in candidates.items():
            costs += [
                (self.cost(box, own[entry]), box, own[entry]) for entry in self.dynamic_k(box, own)
            ]
        return self.to_lowest(costs)

    def simota_shared(self):
        pool = [slot for slot, _ in self.static()]
        takers = {}
        for box in self.boxes:
            for entry in self.dynamic_k(box, pool):
                takers.setdefault(entry, []).append(box)
        return [
            (pool[e], min(self.boxes if boxes[1:] else boxes, key=lambda b: self.cost(b, pool[e])))
            for e, boxes in takers.items()
        ]

    def best_anchor(self):
        owners = {}
        for box, (x1, y1, x2, y2) in self.boxes.items():
            width, height = x2 - x1, y2 - y1
            here = []
            for slot, (column, row, stride, w, h) in self.slots:
                if (column, row) == ((x1 + x2) / 2 // stride, (y1 + y2) / 2 // stride):
                    shared = min(w, width) * min(h, height)
                    here.append((shared / (w * h + width * height - shared), slot))
            owners[max(here)[1]] = box
        return list(owners.items())

    def points(self, box):
        """Yield each slot, its stride, its offset from the centre and its side distances."""
        x1, y1, x2, y2 = self.boxes[box]
        half_w, half_h = max(x2 - x1, 8.16) / 2, max(y2 - y1, 8.16) / 2
        for slot, (column, row, stride, *_) in self.slots:
            dx, dy = (column + 0.5) * stride - (x1 + x2) / 2, (row + 0.5) * stride - (y1 + y2) / 2
            yield slot, stride, (dx, dy), (half_w + dx, half_w - dx, half_h + dy, half_h - dy)

    def fcos(self):
        ranges = {8: (0, 64), 16: (64, 128), 32: (128, math.inf)}
        radius = 2.5 if self.coarse else 1.5
        return self.to_lowest(
            ((x2 - x1) * (y2 - y1), box, slot)
            for box, (x1, y1, x2, y2) in self.boxes.items()
            for slot, stride, offset, sides in self.points(box)
            if min(sides) > 0
            and max(map(abs, offset)) < radius * stride
            and ranges[stride][0] < max(sides) <= ranges[stride][1]
        )

    def atss(self):
        costs = []
        for box, corners in self.boxes.items():
            by_distance = sorted(self.points(box), key=lambda p: math.hypot(*p[2]))
            overlaps = {}
            inside = []
            for level in STRIDES:
                for slot, stride, _, sides in [p for p in by_distance if p[1] == level][:9]:
                    column, row = self.slots[slot][1][:2]
                    anchor = stride * (
                        torch.tensor([column, row] * 2) + torch.tensor([-3.5, -3.5, 4.5, 4.5])
                    )
                    overlaps[slot] = iou(anchor, torch.tensor(corners)).item()
                    if min(sides) > 0:
                        inside.append(slot)
            threshold = statistics.mean(overlaps.values())
            threshold += 0 if self.coarse else statistics.stdev(overlaps.values())
            threshold = min(threshold, max(overlaps[slot] for slot in inside)) * (1 - 1e-5)
            costs += [
                (-overlaps[slot], box, slot) for slot in inside if overlaps[slot] >= threshold
            ]
        return self.to_lowest(costs)

    def in_window(self, box, slot):
        x1, y1, x2, y2 = self.boxes[box]
        column, row, stride, *_ = self.slots[slot][1]
        axes = (column, (x1 + x2) / 2, WIDTH), (row, (y1 + y2) / 2, HEIGHT)
        return all(
            abs(cell - max(2, min(centre // stride, side // stride - 3))) <= 2
            for cell, centre, side in axes
        )

    def points_inside(self, box):
        return [s for s, *_, sides in self.points(box) if min(sides) > 0 and self.in_window(box, s)]

    def task_aligned(self):
        costs = []
        overlap = {}
        alignment = {}
        for box in self.boxes:
            inside = self.points_inside(box)
            for slot in inside:
                overlap[slot, box] = max(0, self.overlap(box, slot, complete_iou))
                prob = self.logits[slot, 64 + self.classes[box]].sigmoid().item()
                alignment[slot, box] = prob**0.5 * overlap[slot, box] ** 6
            best = sorted(inside, key=lambda slot: -alignment[slot, box])[: self.top_k]
            costs += [(-overlap[slot, box], box, slot) for slot in best]
        pairs = self.to_lowest(costs)
        rows = []
        for slot, box in pairs:
            best_overlap, best = (
                max(of[p] for p in pairs if p[1] == box) for of in (overlap, alignment)
            )
            soft_target = alignment[slot, box] * best_overlap / best if best > 1e-30 else 0
            rows.append((slot, box, pytest.approx(soft_target, abs=1e-4)))
        return rows


def decoder_and_logits(assigner):
    if assigner in ASSIGNERS_OF["anchor-free"]:
        decoder = AnchorFreeDecoder(STRIDES, HEIGHT, WIDTH)
        logits = torch.randn(3, len(decoder.level), 67)
        logits[..., :64] -= 0.5 * torch.arange(16).tile(4)
        return decoder, logits
    if assigner in ASSIGNERS_OF["yolox"]:
        decoder = YoloxDecoder(STRIDES, HEIGHT, WIDTH)
        return decoder, 0.5 + 0.5 * torch.randn(3, len(decoder.level), 8)
    decoder = Yolov7Decoder(small_spec().anchors, STRIDES, HEIGHT, WIDTH)
    return decoder, torch.randn(3, len(decoder.level), 8)


@pytest.mark.parametrize("assigner", ASSIGNERS)
@pytest.mark.parametrize("seed", range(4))
def test_an_assigner_agrees_with_a_plain_loop(assigner, seed, monkeypatch):
    monkeypatch.setattr(matches_module, "_MOST_PAIRS", 2500)  # This makes several chunks.
    choice = {"coarse": True, "top_k": 20} if seed % 2 else {"coarse": False, "top_k": 10}
    targets = random_targets(seed, (WIDTH, HEIGHT))
    if assigner == "simota-shared":  # Its pool would hold the two equal boxes in either order.
        targets.valid[:, 1] = False
    decoder, logits = decoder_and_logits(assigner)
    matches = ASSIGNERS[assigner](decoder, logits, targets, **choice)
    without_a_slot = 0
    for image in range(3):
        plain = Plain(decoder, logits, targets, image, **choice)
        expected = getattr(plain, assigner.replace("-", "_"))()
        columns = [matches.slots, matches.boxes]
        if matches.soft_targets is not None:
            columns.append(matches.soft_targets)
        found = zip(*(c[image, matches.positive[image]].tolist() for c in columns), strict=True)
        assert len(expected) > 4
        assert sorted(found) == sorted(expected)
        without_a_slot += len(plain.boxes.keys() - {row[1] for row in expected})
    assert unmatched(matches, targets) == without_a_slot


@pytest.mark.parametrize("assigner", ["simota", "best-anchor", *ASSIGNERS_OF["anchor-free"]])
def test_a_sliver_that_fits_no_anchor_and_holds_no_point_is_still_learnt(assigner):
    spec = small_spec(anchor_free=assigner in ASSIGNERS_OF["anchor-free"])
    decoder = build_decoder(spec)
    targets = pad([[[2.0, 30, 62, 30.5]]], [[0]])
    logits = torch.zeros(1, len(decoder.level), 66 if spec.anchor_free else 7)
    matches = ASSIGNERS[assigner](decoder, logits, targets, coarse=False, top_k=10)
    assert unmatched(matches, targets) == 0


CROWD = """
import resource, sys, torch
from support import HEADS, PAIRINGS, small_spec
from yoloforge.config.schema import LossParams
from yoloforge.models.assigners.matches import unmatched
from yoloforge.models.heads import Logits
from yoloforge.models.network import build_loss
from yoloforge.structures.targets import Targets

def peak_mb():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit

torch.manual_seed(0)
corner = torch.cartesian_prod(torch.arange(50) * 12.5, torch.arange(40) * 15.5)[None] + 1
boxes = torch.cat([corner, corner + 11], -1)
valid = torch.ones(1, 2000, dtype=torch.bool)
targets = Targets(boxes, torch.randint(80, (1, 2000)), valid, 0 * boxes)
before = peak_mb()
for head, assigner in PAIRINGS:
    spec = small_spec(80, resolution=160, **HEADS[head])
    loss = build_loss(spec, LossParams(assigner=assigner), 640)
    fields = 144 if spec.anchor_free else 85
    lead = torch.randn(1, len(loss.decoder.level), fields, requires_grad=True)
    assignment = loss.assign(Logits(lead, None), targets)
    terms = loss(Logits(lead, None), targets, assignment, torch.tensor(0))
    terms.sum().backward()
    learnt = len(assignment.lead.boxes[assignment.lead.positive].unique())
    print(assigner, peak_mb() - before, learnt, int(unmatched(assignment.lead, targets)))
"""


def test_two_thousand_boxes_of_eighty_classes_take_bounded_memory():
    """A cost for each box, slot and class would take 16 GB."""
    done = run(
        sys.executable, "-c", CROWD, cwd=REPOSITORY, env={"PYTHONPATH": "src:tests:benchmarks"}
    )
    rows = [line.split() for line in done.stdout.splitlines()]
    assert len(rows) == len(PAIRINGS)
    for assigner, megabytes, learnt, counted in rows:
        assert float(megabytes) < 500, assigner
        assert int(learnt) + int(counted) == 2000, assigner
        assert int(learnt) > 300, assigner
