import numpy as np
import pytest
import torch
from support import coco_document, ingest, picture, small_spec, write

from yoloforge.config.catalogue import PUBLISHED
from yoloforge.config.schema import AnchorParams, ModelParams, Params
from yoloforge.data.shards import Split
from yoloforge.errors import YoloforgeError
from yoloforge.models.anchors import anchors_for, box_sizes, choose_anchors, fit_anchors, fitness
from yoloforge.models.anchors_file import read_anchors
from yoloforge.models.network import InferenceModel, Network
from yoloforge.models.weights import load_network, save_network

STOCK = PUBLISHED["yolov7-tiny"].anchors


def test_clusters_are_found():
    rng = np.random.default_rng(0)
    centres = np.array([(8 * 1.5**i, 8 * 1.5**i * (1 + i % 2 * 0.5)) for i in range(9)])
    sizes = centres.repeat(50, 0) * rng.uniform(0.97, 1.03, (450, 2))
    sets = fit_anchors(sizes, STOCK, generations=100, seed=0)
    assert np.reshape(sets["k-means"]["anchors"], (9, 2)) == pytest.approx(centres, rel=0.02)
    assert sets["refined"]["mean_iou"] > 0.95 > sets["stock"]["mean_iou"]


def test_refinement_is_fitter_and_seeded():
    sizes = np.random.default_rng(0).lognormal(4, 0.9, (500, 2))
    sets = fit_anchors(sizes, STOCK, generations=300, seed=3)
    before, after = (np.reshape(sets[k]["anchors"], (9, 2)) for k in ("k-means", "refined"))
    assert fitness(sizes, after) > fitness(sizes, before)
    assert fit_anchors(sizes, STOCK, generations=300, seed=3) == sets


def test_ratings_agree_with_a_plain_loop():
    sizes = np.random.default_rng(0).lognormal(3, 1.5, (200, 2))
    rated = fit_anchors(np.array(sizes), STOCK, generations=0, seed=0)["stock"]
    anchors = np.reshape(STOCK, (9, 2))
    ious = []
    is_reachable = []
    for w, h in sizes:
        overlaps = [(min(w, a) * min(h, b), a * b) for a, b in anchors]
        ious.append(max(overlap / (w * h + area - overlap) for overlap, area in overlaps))
        is_reachable.append(any(max(w / a, a / w, h / b, b / h) < 4 for a, b in anchors))
    assert rated["mean_iou"] == pytest.approx(np.mean(ious), abs=1e-4)
    assert rated["best_possible_recall"] == pytest.approx(np.mean(is_reachable)) != 1


@pytest.mark.parametrize("sizes", [[(30.0, 20)], [(30.0, 20)] * 40, [(0.1, 0.1), (50, 50)]])
def test_there_are_nine_anchors_even_with_fewer_distinct_boxes(sizes):
    anchors = np.array(fit_anchors(np.array(sizes), STOCK, 20, 0)["refined"]["anchors"])
    assert anchors.shape == (3, 3, 2) and (anchors >= 2).all()


def test_anchors_grow_with_the_stride(tmp_path):
    """Divided by their strides, anchors of 20 to 40 px would seem to shrink."""
    sizes = np.random.default_rng(0).uniform(20, 40, (300, 2))
    anchors = fit_anchors(sizes, STOCK, 50, 0)["refined"]["anchors"]
    network = Network(small_spec(anchors=anchors)).fused()
    for output in network.lead.head.outputs:  # With logits of 0, each box is its anchor.
        output.weight.data.zero_()
        output.bias.data.zero_()
    save_network(network, tmp_path / "model.safetensors")
    model = InferenceModel(load_network(tmp_path / "model.safetensors"))
    boxes = model(torch.zeros(1, 3, 64, 64))[0][0]
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    fine, middle, coarse = (
        areas[model.decoder.slot_stride[:, 0] == stride] for stride in (8, 16, 32)
    )
    assert 400 < fine.max() < middle.min() <= middle.max() < coarse.min() < 1600


def test_a_crowd_is_no_anchor_sample(tmp_path):
    for split in ("train", "val", "test"):
        picture(tmp_path / "source" / f"{split}.png", (320, 100))
        boxes = [(1, 1, (0, 0, 20, 10), 0), (1, 1, (50, 0, 200, 90), 1)]
        document = coco_document([(1, f"{split}.png", (320, 100))], boxes, {1: "cat"})
        write(tmp_path / "source" / f"{split}.json", document)
    split = Split(ingest(tmp_path / "source", tmp_path / "dataset"), "train")
    assert box_sizes(split).tolist() == [[40, 20]]


def chosen(sizes, name="yolov7-tiny", method=None, start=None):
    params = Params(
        model=ModelParams(name=name), anchors=AnchorParams(method=method, generations=30)
    )
    return choose_anchors(np.array(sizes), params, start)


@pytest.mark.parametrize(("name", "shape"), [("yolov2", (1, 5, 2)), ("yolov7-w6", (4, 3, 2))])
def test_each_method_gives_the_anchors_that_the_model_takes(name, shape):
    sizes = np.random.default_rng(0).lognormal(4, 0.5, (200, 2))
    published = PUBLISHED[name]
    stock, clustered, refined = (
        np.array(anchors_for(chosen(sizes, name, method), published.resolution, None))
        for method in ("stock", "k-means", None)
    )
    assert stock == pytest.approx(np.array(published.anchors), abs=0.002)
    assert clustered.shape == refined.shape == shape and not np.allclose(clustered, refined)


def test_a_trained_head_keeps_its_anchors_unless_they_cannot_reach_the_boxes():
    start = small_spec(resolution=128)
    sizes = np.random.default_rng(0).uniform(80, 300, (50, 2))
    assert anchors_for(chosen(sizes, start=start), 192, start) == start.anchors
    assert chosen(sizes / 20, start=start)["method"] == "refined"
    assert chosen(sizes, method="k-means", start=start)["method"] == "k-means"


def test_anchors_json_is_read_back_unless_it_has_another_format(tmp_path):
    document = chosen([(30.0, 20), (50, 60)])
    path = write(tmp_path / "anchors.json", document)
    assert anchors_for(read_anchors(path), 320, None) == anchors_for(document, 320, None)
    write(path, document | {"format": 2})
    with pytest.raises(YoloforgeError, match="has format 2"):
        read_anchors(path)
