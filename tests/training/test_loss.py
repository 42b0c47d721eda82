import json
import math

import pytest
import torch
from support import shared, small_card

from yoloforge.boxes import complete_iou, iou
from yoloforge.config import LossParams
from yoloforge.models.head import Grid
from yoloforge.models.network import Logits, Network, grid_of
from yoloforge.training.assign import ASSIGNERS, nominate, simota
from yoloforge.training.augment import Targets
from yoloforge.training.loss import Loss


def pad(boxes, classes, ignored=None):
    """Per-image lists -> targets, with spare room that holds junk."""
    room = max(map(len, boxes)) + 2
    return Targets(
        boxes=torch.tensor([[*b, *[[3.0, 5, 40, 30]] * (room - len(b))] for b in boxes]),
        classes=torch.tensor([[*c, *[0] * (room - len(c))] for c in classes]),
        real=torch.tensor([[i < len(b) for i in range(room)] for b in boxes]),
        ignored=torch.zeros(len(boxes), 1, 4) if ignored is None else torch.tensor(ignored),
    )


class Case:
    """One case of the oracle, in this package's terms."""

    def __init__(self, index):
        oracle = json.loads(shared("oracles/loss.json").read_text())
        self.tolerance = {"rel": oracle["tolerance"]["rtol"], "abs": oracle["tolerance"]["atol"]}
        self.data = case = oracle["cases"][index]
        side = case["image_size"]
        self.grid = Grid(case["anchors_px"], case["strides"], side, side)
        self.indices = [
            [n for n, target in enumerate(case["targets"]) if target[0] == image]
            for image in range(case["batch"])
        ]
        rows = [[case["targets"][n] for n in indices] for indices in self.indices]
        corners = [
            [
                [side * v for v in (x - w / 2, y - h / 2, x + w / 2, y + h / 2)]
                for *_, x, y, w, h in r
            ]
            for r in rows
        ]
        self.targets = pad(corners, [[target[1] for target in r] for r in rows])

    def logits(self, head):
        levels = zip(self.data[head], self.data["shapes"], strict=True)
        flat = [torch.tensor(values).view(shape).flatten(1, 3) for values, shape in levels]
        return torch.cat(flat, 1).requires_grad_()

    def loss(self, assigner):
        gains = self.data["gains"]
        params = LossParams(
            assigner=assigner,
            per_level=True,
            box=gains["box"],
            objectness=gains["obj"],
            classes=gains["cls"],
            aux=self.data["aux_weight"],
            label_smoothing=self.data["label_smoothing"],
        )
        return Loss(self.grid, params)

    def rows(self, matches):
        places = [
            (level, anchor, row, column)
            for level, (_, anchors, rows, columns, _) in enumerate(self.data["shapes"])
            for anchor in range(anchors)
            for row in range(rows)
            for column in range(columns)
        ]
        found = []
        for image, pair in matches.positive.nonzero().tolist():
            level, *rest = places[matches.slots[image, pair]]
            found.append([level, image, *rest, self.indices[image][matches.boxes[image, pair]]])
        return sorted(found)

    def check(self, name, loss, logits, targets):
        expected, terms = self.data[name], loss(logits, targets)
        wanted = [expected[key] for key in ("box", "obj", "cls")]
        assert terms.tolist() == pytest.approx(wanted, **self.tolerance)
        (terms.sum() * self.data["batch"]).backward()
        found = [
            head.grad[:, self.grid.level == level, fields].abs().sum().item()
            for head in logits
            if head is not None
            for level in range(len(self.grid.levels))
            for fields in (slice(4), 4, slice(5, None))
        ]
        wanted = [value for level in expected["grad_l1"] for value in level]
        assert found == pytest.approx(wanted, **self.tolerance)


@pytest.fixture(params=range(4))
def case(request):
    return Case(request.param)


def test_candidates_match_the_reference(case):
    for key, coarse in (("candidates_3", False), ("candidates_5", True)):
        assert (
            case.rows(nominate(case.grid, case.targets, coarse=coarse).as_matches())
            == case.data[key]
        )


def test_simota_matches_the_reference(case):
    loss, logits = case.loss("simota-shared"), Logits(case.logits("lead"), None)
    assert case.rows(loss.assign(logits, case.targets).lead) == case.data["ota"]["positives"]
    case.check("ota", loss, logits, case.targets)


def test_coarse_to_fine_matches_the_reference(case):
    loss, logits = case.loss("simota-shared"), Logits(case.logits("lead"), case.logits("aux"))
    assignment = loss.assign(logits, case.targets)
    assert case.rows(assignment.lead) == case.data["aux_ota"]["lead_positives"]
    assert case.rows(assignment.aux) == case.data["aux_ota"]["aux_positives"]
    case.check("aux_ota", loss, logits, case.targets)


def test_no_targets_matches_the_reference(case):
    nothing = case.targets._replace(real=torch.zeros_like(case.targets.real))
    case.check("no_targets", case.loss("simota-shared"), Logits(case.logits("lead"), None), nothing)


@pytest.mark.parametrize("index", range(3))
def test_static_loss_matches_the_reference(index):
    case = Case(index)
    case.check("static", case.loss("static"), Logits(case.logits("lead"), None), case.targets)


def test_complete_iou():
    a, b = torch.tensor([3.0, 4, 7, 6]), torch.tensor([4.5, 3.5, 7.5, 7.5])
    assert complete_iou(a, b).item() == pytest.approx(0.2887807, abs=1e-6)


def plain_simota(grid, logits, boxes, classes, candidates, top):
    """For one image: {slot: box}."""
    predicted, bids = grid.boxes(logits), {}
    beliefs = (logits[:, 5:].sigmoid() * logits[:, 4:5].sigmoid()).sqrt().tolist()
    for box, slots in enumerate(candidates):
        overlaps = {slot: iou(boxes[box], predicted[slot]).item() for slot in slots}
        costs = {
            slot: -3 * math.log(overlaps[slot] + 1e-8)
            - sum(math.log(p if k == classes[box] else 1 - p) for k, p in enumerate(beliefs[slot]))
            for slot in slots
        }
        earned = max(1, int(sum(sorted(overlaps.values())[-top:])))
        for slot in sorted(slots, key=costs.get)[:earned]:
            bids.setdefault(slot, []).append((costs[slot], box))
    return {slot: min(offers)[1] for slot, offers in bids.items()}


@pytest.mark.parametrize("seed", range(6))
def test_the_default_assigner_agrees_with_a_plain_loop(seed):
    torch.manual_seed(seed)
    coarse, top = (True, 20) if seed % 2 else (False, 10)
    grid = Grid(small_card().anchors, (8, 16, 32), height=64, width=96)
    corner = torch.rand(3, 9, 2) * torch.tensor([56, 24])
    boxes = torch.cat([corner, corner + 4 + 36 * torch.rand(3, 9, 2)], -1)
    classes = torch.randint(3, (3, 9))
    boxes[:, 1], classes[:, 1] = boxes[:, 0], classes[:, 0]  # an exact tie
    targets = Targets(boxes, classes, torch.rand(3, 9) < 0.85, torch.zeros(3, 1, 4))
    logits = torch.randn(3, len(grid.level), 8)

    matches = simota(grid, logits, targets, coarse=coarse, top=top)
    slots, valid = nominate(grid, targets, coarse=coarse, rescue=True)
    for image in range(3):
        own = [row[mask].tolist() for row, mask in zip(slots[image], valid[image], strict=True)]
        wanted = plain_simota(grid, logits[image], boxes[image], classes[image], own, top)
        pairs = torch.stack([matches.slots[image], matches.boxes[image]], 1)[
            matches.positive[image]
        ]
        assert sorted(map(tuple, pairs.tolist())) == sorted(wanted.items())


def test_a_box_that_fits_no_anchor_is_still_learnt():
    grid, targets = grid_of(small_card()), pad([[[2.0, 30, 62, 30.5]]], [[0]])
    assert not nominate(grid, targets, coarse=False).valid.any()
    logits = torch.zeros(1, len(grid.level), 7)
    assert simota(grid, logits, targets, coarse=False, top=10).positive.sum() == 1


@pytest.mark.parametrize("assigner", ASSIGNERS)
@pytest.mark.parametrize("classes", [1, 3])
def test_case_6_a_batch_with_no_objects(assigner, classes):
    network = Network(small_card(classes, aux=True))
    loss = Loss(grid_of(network.card), LossParams(assigner=assigner))
    box, objectness, _ = terms = loss(network(torch.rand(2, 3, 64, 64)), pad([[], []], [[], []]))
    terms.sum().backward()
    assert box == 0 and 0 < objectness < math.inf
    assert all(p.grad is not None and p.grad.isfinite().all() for p in network.parameters())


def test_case_4_an_ignored_region_is_not_background():
    grid = Grid(small_card().anchors, (8, 16, 32), height=64, width=96)
    targets = pad([[[4.0, 4, 20, 28]]], [[1]], ignored=[[[0.0, 0, 64, 32]]])
    logits = torch.zeros(1, len(grid.level), 7, requires_grad=True)
    loss = Loss(grid, LossParams())
    loss(Logits(logits, None), targets).sum().backward()

    column, row, stride = grid.priors[:, :3].T
    trained = (column * stride >= 64) | (row * stride >= 32)
    matches = loss.assign(Logits(logits, None), targets).lead
    assert not trained[matches.slots[matches.positive]].any()
    trained[matches.slots[matches.positive]] = True  # an object in a crowd is still an object
    assert torch.equal(logits.grad[0, :, 4] != 0, trained)
