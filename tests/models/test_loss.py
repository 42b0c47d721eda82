import json
import math

import pytest
import torch
from support import HEADS, PAIRINGS, pad, random_targets, shared, small_spec, terms_of

from yoloforge.config.schema import LossParams
from yoloforge.models.assigners.anchor_based import candidates_for
from yoloforge.models.families.yolov7 import Yolov7Decoder
from yoloforge.models.heads import Logits
from yoloforge.models.losses.base import Gains
from yoloforge.models.losses.yolov7 import Yolov7Loss
from yoloforge.models.network import Network, build_decoder, build_loss
from yoloforge.structures.boxes import complete_iou, iou


class Case:
    """One case of the oracle, in this package's terms."""

    def __init__(self, index):
        oracle = json.loads(shared("oracles/loss.json").read_text())
        self.tolerance = {"rel": oracle["tolerance"]["rtol"], "abs": oracle["tolerance"]["atol"]}
        self.data = case = oracle["cases"][index]
        side = case["image_size"]
        self.decoder = Yolov7Decoder(case["anchors_px"], case["strides"], side, side)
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
        given = self.data["gains"]
        gains = Gains(given["box"], given["obj"], given["cls"], self.data["aux_weight"])
        return Yolov7Loss(self.decoder, assigner, gains, True, self.data["label_smoothing"])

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
        expected = self.data[name]
        terms = terms_of(loss, logits, targets)
        wanted = [expected[key] for key in ("box", "obj", "cls")]
        assert terms.tolist() == pytest.approx(wanted, **self.tolerance)
        (terms.sum() * self.data["batch"]).backward()
        found = [
            head.grad[:, self.decoder.level == level, fields].abs().sum().item()
            for head in logits
            if head is not None
            for level in range(len(self.decoder.levels))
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
            case.rows(candidates_for(case.decoder, case.targets, coarse=coarse).as_matches())
            == case.data[key]
        )


def test_simota_matches_the_reference(case):
    loss = case.loss("simota-shared")
    logits = Logits(case.logits("lead"), None)
    assert case.rows(loss.assign(logits, case.targets).lead) == case.data["ota"]["positives"]
    case.check("ota", loss, logits, case.targets)


def test_coarse_to_fine_matches_the_reference(case):
    loss = case.loss("simota-shared")
    logits = Logits(case.logits("lead"), case.logits("aux"))
    assignment = loss.assign(logits, case.targets)
    assert case.rows(assignment.lead) == case.data["aux_ota"]["lead_positives"]
    assert case.rows(assignment.aux) == case.data["aux_ota"]["aux_positives"]
    case.check("aux_ota", loss, logits, case.targets)


def test_no_targets_matches_the_reference(case):
    nothing = case.targets._replace(valid=torch.zeros_like(case.targets.valid))
    case.check("no_targets", case.loss("simota-shared"), Logits(case.logits("lead"), None), nothing)


@pytest.mark.parametrize("index", range(3))
def test_static_loss_matches_the_reference(index):
    case = Case(index)
    case.check("static", case.loss("static"), Logits(case.logits("lead"), None), case.targets)


def test_complete_iou_matches_a_worked_example():
    a = torch.tensor([3.0, 4, 7, 6])
    b = torch.tensor([4.5, 3.5, 7.5, 7.5])
    assert complete_iou(a, b).item() == pytest.approx(0.2887807, abs=1e-6)


def pairs_of(matches):
    """Return for each image a map from each positive slot to its position in the matches."""
    return [
        {slots[pair].item(): pair for pair in positive.nonzero().flatten().tolist()}
        for slots, positive in zip(matches.slots, matches.positive, strict=True)
    ]


@pytest.mark.parametrize("head", ["yolov7", "yolox"])
def test_a_loss_with_objectness_agrees_with_a_plain_loop(head):
    loss = build_loss(small_spec(3, **HEADS[head]), LossParams(box=2, objectness=3, classes=5))
    targets = random_targets(0, (64, 64))
    logits = torch.randn(3, len(loss.decoder.level), 8)
    matches = loss.assign(Logits(logits, None), targets).lead
    sums = torch.zeros(3)
    positives = 0

    def entropy(logit, wanted):
        return -(wanted * logit.sigmoid().log() + (1 - wanted) * (-logit).sigmoid().log()).sum()

    for image, pair_of in enumerate(pairs_of(matches)):
        for slot, (raw, box) in enumerate(
            zip(logits[image], loss.decoder.boxes(logits[image]), strict=True)
        ):
            objectness = 0
            if slot in pair_of:
                index = matches.boxes[image, pair_of[slot]]
                gt_box = targets.boxes[image, index]
                gt_class = torch.eye(3)[targets.classes[image, index]]
                positives += 1
                if head == "yolox":
                    objectness = 1
                    sums[0] += 2 * (1 - iou(box, gt_box) ** 2)
                    sums[2] += 5 * entropy(raw[5:], gt_class * iou(box, gt_box))
                else:
                    objectness = max(complete_iou(box, gt_box), 0)
                    sums[0] += 2 * (1 - complete_iou(box, gt_box))
                    sums[2] += 5 * entropy(raw[5:], gt_class)
            sums[1] += 3 * entropy(raw[4], objectness)
    found = terms_of(loss, Logits(logits, None), targets)
    torch.testing.assert_close(found, sums / positives, rtol=1e-4, atol=0)


@pytest.mark.parametrize("warming_up", [0.0, 1.0])
@pytest.mark.parametrize("seed", range(2))
def test_the_region_loss_has_the_gradients_that_darknet_writes(seed, warming_up):
    spec = small_spec(3, "yolov2", 128)
    targets = random_targets(seed, (128, 128))
    loss = build_loss(spec, LossParams())
    anchors = spec.anchors[0]
    logits = (0.5 * torch.randn(3, 5 * 16, 8)).requires_grad_()
    terms_of(loss, Logits(logits, None), targets, warming_up).sum().backward()

    matches = loss.assign(Logits(logits, None), targets).lead
    spared = 0
    for image, pair_of in enumerate(pairs_of(matches)):
        for slot, raw in enumerate(logits[image].detach()):
            anchor_w, anchor_h = anchors[slot // 16]
            row, column = divmod(slot % 16, 4)
            sx, sy, _, _, objectness = raw[:5].sigmoid().tolist()
            x, y = 32 * (column + sx), 32 * (row + sy)
            tw, th = raw[2:4].tolist()
            w, h = min(anchor_w * math.exp(tw), 256), min(anchor_h * math.exp(th), 256)
            pred_box = torch.tensor([x - w / 2, y - h / 2, x + w / 2, y + h / 2])
            if slot in pair_of:
                index = matches.boxes[image, pair_of[slot]]
                box = targets.boxes[image, index]
                x1, y1, x2, y2 = box.tolist()
                scale = 2 - (x2 - x1) * (y2 - y1) / 128**2
                target = [(x1 + x2) / 64 - column, (y1 + y2) / 64 - row]
                target += [math.log((x2 - x1) / anchor_w), math.log((y2 - y1) / anchor_h)]
                error = 5 * (objectness - iou(pred_box, box).item())
                classes = raw[5:].softmax(0) - torch.eye(3)[targets.classes[image, index]]
            else:
                scale = 0.01 * warming_up
                target = [0.5, 0.5, 0, 0]
                classes = torch.zeros(3)
                near = (iou(pred_box, targets.boxes[image, targets.valid[image]]) > 0.6).any()
                error = 0 if near else objectness
                spared += near
            slopes = sx * (1 - sx), sy * (1 - sy), 1, 1
            wanted = [
                scale * (v - a) * s
                for v, a, s in zip((sx, sy, tw, th), target, slopes, strict=True)
            ]
            wanted += [error * objectness * (1 - objectness), *classes.tolist()]
            assert (3 * logits.grad[image, slot]).tolist() == pytest.approx(wanted, abs=1e-5)
    assert spared or seed


@pytest.mark.parametrize("assigner", ["task-aligned", "fcos"])
def test_the_anchor_free_loss_agrees_with_a_plain_loop(assigner):
    loss = build_loss(small_spec(3, anchor_free=True), LossParams(assigner=assigner))
    targets = random_targets(0, (64, 64))
    decoder = loss.decoder
    logits = torch.randn(3, len(decoder.level), 67)
    logits[..., :64] -= 0.5 * torch.arange(16).tile(4)
    matches = loss.assign(Logits(logits, None), targets).lead
    box = classes = total = 0
    for image, pair_of in enumerate(pairs_of(matches)):
        for slot, (column, row, stride) in enumerate(torch.cat(decoder.priors()[:2], 1).tolist()):
            raw = logits[image, slot]
            wanted = torch.zeros(3)
            if slot in pair_of:
                index = matches.boxes[image, pair_of[slot]]
                x, y = column + 0.5, row + 0.5
                shares = raw[:64].view(4, 16).softmax(1)
                left, top, right, bottom = (shares @ torch.arange(16.0)).tolist()
                pred_box = stride * torch.tensor([x - left, y - top, x + right, y + bottom])
                gt_box = targets.boxes[image, index]
                x1, y1, x2, y2 = (gt_box / stride).tolist()
                target = (
                    iou(pred_box, gt_box)
                    if assigner == "fcos"
                    else matches.soft_targets[image, pair_of[slot]]
                )
                dfl = 0
                for share, cells in zip(shares, (x - x1, y - y1, x2 - x, y2 - y), strict=True):
                    below, part = divmod(min(max(cells, 0), 14.99), 1)
                    nearer, farther = share[int(below) : int(below) + 2].log()
                    dfl -= (1 - part) * nearer + part * farther
                box += target * (7.5 * (1 - complete_iou(pred_box, gt_box)) + 1.5 * dfl / 4)
                wanted[targets.classes[image, index]] = target
                total = total + target
            p = raw[64:].sigmoid()
            classes -= 0.5 * (wanted * p.log() + (1 - wanted) * (1 - p).log()).sum()
    assert total > 1
    assert terms_of(loss, Logits(logits, None), targets).tolist() == pytest.approx(
        [float(box / total), 0, float(classes / total)], rel=1e-4
    )


@pytest.mark.parametrize(("head", "assigner"), PAIRINGS)
@pytest.mark.parametrize("classes", [1, 3])
def test_a_batch_with_no_objects_has_a_finite_loss_and_gradient(head, assigner, classes):
    network = Network(small_spec(classes, aux=True, **HEADS[head]))
    loss = build_loss(network.spec, LossParams(assigner=assigner))
    terms = terms_of(loss, network(torch.rand(2, 3, 64, 64)), pad([[], []], [[], []]))
    terms.sum().backward()
    assert terms[0] == 0
    assert 0 < terms.sum() < math.inf
    assert all(p.grad is not None and p.grad.isfinite().all() for p in network.parameters())


@pytest.mark.parametrize("head", HEADS)
def test_an_ignored_region_is_not_background(head):
    spec = small_spec(resolution=96, **HEADS[head])
    decoder = build_decoder(spec)
    loss = build_loss(spec, LossParams())
    targets = pad([[[4.0, 4, 20, 28]]], [[1]], ignored=[[[0.0, 0, 64, 32]]])
    fields, score_field = (66, 64) if spec.anchor_free else (7, 4)
    logits = torch.zeros(1, len(decoder.level), fields, requires_grad=True)
    terms_of(loss, Logits(logits, None), targets).sum().backward()

    column, row, stride = torch.cat(decoder.priors()[:2], 1).T
    trained = (column * stride >= 64) | (row * stride >= 32)
    matches = loss.assign(Logits(logits, None), targets).lead
    assert not trained[matches.slots[matches.positive]].any()
    trained[matches.slots[matches.positive]] = True  # An object in a crowd is still an object.
    assert torch.equal(logits.grad[0, :, score_field] != 0, trained)
