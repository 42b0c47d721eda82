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
from yoloforge.models.decoders import PointDecoder, Yolov7Decoder, build_decoder
from yoloforge.models.losses.base import ASSIGNERS
from yoloforge.structures.boxes import complete_iou, iou

WIDTH, HEIGHT, STRIDES = 192, 128, (8, 16, 32)


class Plain:
    """One image. Each method gives a list of (slot, box), or for task-aligned (slot, box, aim)."""

    def __init__(self, decoder, logits, targets, image, coarse, top):
        self.coarse, self.top = coarse, top
        self.slots = list(enumerate(torch.cat(decoder.places(), 1).tolist()))
        self.predicted, self.logits = decoder.boxes(logits[image]), logits[image]
        self.boxes = {
            index: targets.boxes[image, index].tolist()
            for index in targets.valid[image].nonzero().flatten().tolist()
        }
        self.classes = targets.classes[image].tolist()

    def nominees(self, box, rescue=False):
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
            found += [slot] * (fits and (column, row) in cells)
        return found

    def overlap(self, box, slot, measure=iou):
        return measure(self.predicted[slot], torch.tensor(self.boxes[box])).item()

    def cost(self, box, slot):
        probs = (self.logits[slot, 5:].sigmoid() * self.logits[slot, 4].sigmoid()).sqrt().tolist()
        chances = [p if k == self.classes[box] else 1 - p for k, p in enumerate(probs)]
        return -3 * math.log(self.overlap(box, slot) + 1e-8) - sum(map(math.log, chances))

    def earned(self, box, slots):
        """Positions in `slots`."""
        count = max(1, int(sum(sorted(self.overlap(box, slot) for slot in slots)[-self.top :])))
        return sorted(range(len(slots)), key=lambda entry: self.cost(box, slots[entry]))[:count]

    @staticmethod
    def to_lowest(bids):
        winners = {}
        for _, box, slot in sorted(bids):
            winners.setdefault(slot, box)
        return list(winners.items())

    def static(self):
        return [(slot, box) for box in self.boxes for slot in self.nominees(box)]

    def simota(self):
        bids = []
        for box in self.boxes:
            own = self.nominees(box, rescue=True)
            bids += [
                (self.cost(box, own[entry]), box, own[entry]) for entry in self.earned(box, own)
            ]
        return self.to_lowest(bids)

    def simota_shared(self):
        pool, takers = [slot for slot, _ in self.static()], {}
        for box in self.boxes:
            for entry in self.earned(box, pool):
                takers.setdefault(entry, []).append(box)
        return [
            (pool[e], min(self.boxes if boxes[1:] else boxes, key=lambda b: self.cost(b, pool[e])))
            for e, boxes in takers.items()
        ]

    def best_anchor(self):
        owners = {}
        for box, (x1, y1, x2, y2) in self.boxes.items():
            width, height, here = x2 - x1, y2 - y1, []
            for slot, (column, row, stride, w, h) in self.slots:
                if (column, row) == ((x1 + x2) / 2 // stride, (y1 + y2) / 2 // stride):
                    shared = min(w, width) * min(h, height)
                    here.append((shared / (w * h + width * height - shared), slot))
            owners[max(here)[1]] = box
        return list(owners.items())

    def points(self, box):
        """Each slot, its stride, its offset from the centre, and its distances to the sides."""
        x1, y1, x2, y2 = self.boxes[box]
        half_w, half_h = max(x2 - x1, 8.16) / 2, max(y2 - y1, 8.16) / 2
        for slot, (column, row, stride, *_) in self.slots:
            dx, dy = (column + 0.5) * stride - (x1 + x2) / 2, (row + 0.5) * stride - (y1 + y2) / 2
            yield slot, stride, (dx, dy), (half_w + dx, half_w - dx, half_h + dy, half_h - dy)

    def fcos(self):
        ranges, radius = {8: (0, 64), 16: (64, 128), 32: (128, math.inf)}, 1.5 + self.coarse
        return self.to_lowest(
            ((x2 - x1) * (y2 - y1), box, slot)
            for box, (x1, y1, x2, y2) in self.boxes.items()
            for slot, stride, offset, sides in self.points(box)
            if min(sides) > 0
            and max(map(abs, offset)) < radius * stride
            and ranges[stride][0] < max(sides) <= ranges[stride][1]
        )

    def atss(self):
        bids = []
        for box, corners in self.boxes.items():
            by_distance, overlaps, inside = (
                sorted(self.points(box), key=lambda p: math.hypot(*p[2])),
                {},
                [],
            )
            for level in STRIDES:
                for slot, stride, _, sides in [p for p in by_distance if p[1] == level][:9]:
                    column, row = self.slots[slot][1][:2]
                    anchor = stride * (
                        torch.tensor([column, row] * 2) + torch.tensor([-3.5, -3.5, 4.5, 4.5])
                    )
                    overlaps[slot] = iou(anchor, torch.tensor(corners)).item()
                    inside += [slot] * (min(sides) > 0)
            bar = statistics.mean(overlaps.values())
            bar += 0 if self.coarse else statistics.stdev(overlaps.values())
            bar = min(bar, max(overlaps[slot] for slot in inside)) * (1 - 1e-5)
            bids += [(-overlaps[slot], box, slot) for slot in inside if overlaps[slot] >= bar]
        return self.to_lowest(bids)

    def in_window(self, box, slot):
        (x1, y1, x2, y2), (column, row, stride, *_) = self.boxes[box], self.slots[slot][1]
        axes = (column, (x1 + x2) / 2, WIDTH), (row, (y1 + y2) / 2, HEIGHT)
        return all(
            abs(cell - max(2, min(centre // stride, side // stride - 3))) <= 2
            for cell, centre, side in axes
        )

    def task_aligned(self):
        bids, overlap, alignment = [], {}, {}
        for box in self.boxes:
            inside = [
                s for s, *_, sides in self.points(box) if min(sides) > 0 and self.in_window(box, s)
            ]
            for slot in inside:
                overlap[slot, box] = max(0, self.overlap(box, slot, complete_iou))
                belief = self.logits[slot, 64 + self.classes[box]].sigmoid().item()
                alignment[slot, box] = belief**0.5 * overlap[slot, box] ** 6
            best = sorted(inside, key=lambda slot: -alignment[slot, box])[: self.top]
            bids += [(-overlap[slot, box], box, slot) for slot in best]
        pairs, rows = self.to_lowest(bids), []
        for slot, box in pairs:
            best_overlap, best = (
                max(of[p] for p in pairs if p[1] == box) for of in (overlap, alignment)
            )
            aim = alignment[slot, box] * best_overlap / best if best > 1e-30 else 0
            rows.append((slot, box, pytest.approx(aim, abs=1e-4)))
        return rows


def grid_and_logits(assigner):
    if assigner in ASSIGNERS_OF["anchor-free"]:
        decoder = PointDecoder(STRIDES, HEIGHT, WIDTH)
        logits = torch.randn(3, len(decoder.level), 67)
        logits[..., :64] -= 0.5 * torch.arange(16).tile(4)
        return decoder, logits
    decoder = Yolov7Decoder(small_spec().anchors, STRIDES, HEIGHT, WIDTH)
    return decoder, torch.randn(3, len(decoder.level), 8)


@pytest.mark.parametrize("assigner", ASSIGNERS)
@pytest.mark.parametrize("seed", range(4))
def test_an_assigner_agrees_with_a_plain_loop(assigner, seed, monkeypatch):
    monkeypatch.setattr(matches_module, "_MOST_PAIRS", 2500)  # so that there are several pieces
    choice = {"coarse": True, "top": 20} if seed % 2 else {"coarse": False, "top": 10}
    targets = random_targets(seed, (WIDTH, HEIGHT))
    if assigner == "simota-shared":  # whose pool would hold the two alike in either order
        targets.valid[:, 1] = False
    decoder, logits = grid_and_logits(assigner)
    matches = ASSIGNERS[assigner](decoder, logits, targets, **choice)
    without_a_slot = 0
    for image in range(3):
        plain = Plain(decoder, logits, targets, image, **choice)
        wanted = getattr(plain, assigner.replace("-", "_"))()
        columns = [matches.slots, matches.boxes] + [matches.soft_targets] * (
            matches.soft_targets is not None
        )
        found = zip(*(c[image, matches.positive[image]].tolist() for c in columns), strict=True)
        assert len(wanted) > 4 and sorted(found) == sorted(wanted)
        without_a_slot += len(plain.boxes.keys() - {row[1] for row in wanted})
    assert unmatched(matches, targets) == without_a_slot


@pytest.mark.parametrize("assigner", ["simota", "best-anchor", *ASSIGNERS_OF["anchor-free"]])
def test_a_sliver_that_fits_no_anchor_and_holds_no_point_is_still_learnt(assigner):
    spec = small_spec(anchor_free=assigner in ASSIGNERS_OF["anchor-free"])
    decoder, targets = build_decoder(spec), pad([[[2.0, 30, 62, 30.5]]], [[0]])
    logits = torch.zeros(1, len(decoder.level), 66 if spec.anchor_free else 7)
    assert (
        unmatched(ASSIGNERS[assigner](decoder, logits, targets, coarse=False, top=10), targets) == 0
    )


CROWD = """
import resource, sys, torch
from support import HEADS, PAIRINGS, small_card, terms_of
from yoloforge.config import LossParams
from yoloforge.models.network import Logits
from yoloforge.training.assignment.matches import unmatched
from yoloforge.training.augment import Targets
from yoloforge.training.losses.choice import loss_for

def peak_mb():
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit

torch.manual_seed(0)
corner = torch.cartesian_prod(torch.arange(50) * 12.5, torch.arange(40) * 15.5)[None] + 1
boxes, real = torch.cat([corner, corner + 11], -1), torch.ones(1, 2000, dtype=torch.bool)
targets, before = Targets(boxes, torch.randint(80, (1, 2000)), real, 0 * boxes), peak_mb()
for head, assigner in PAIRINGS:
    card = small_card(80, resolution=160, **HEADS[head])
    loss = loss_for(card, LossParams(assigner=assigner), 640)
    lead = torch.randn(1, len(loss.grid.level), 144 if card.anchor_free else 85, requires_grad=True)
    assignment = loss.assign(Logits(lead, None), targets)
    terms = loss(Logits(lead, None), targets, assignment, torch.tensor(0))
    terms.sum().backward()
    learnt = len(assignment.lead.boxes[assignment.lead.positive].unique())
    print(assigner, peak_mb() - before, learnt, int(unmatched(assignment.lead, targets)))
"""


def test_case_11_two_thousand_boxes_of_eighty_classes_in_bounded_memory():
    """A cost for each box, slot and class would take 16 GB."""
    done = run(sys.executable, "-c", CROWD, cwd=REPOSITORY, env={"PYTHONPATH": "tests:benchmarks"})
    rows = [line.split() for line in done.stdout.splitlines()]
    assert len(rows) == len(PAIRINGS)
    for assigner, megabytes, learnt, counted in rows:
        assert float(megabytes) < 500, assigner
        assert int(learnt) + int(counted) == 2000 and int(learnt) > 300, assigner
