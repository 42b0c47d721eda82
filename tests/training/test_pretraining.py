import numpy as np
import pytest
import torch
from support import COLOURS, make_job, picture, small_card, write

from yoloforge.config import PretrainParams
from yoloforge.data.class_folders import class_folders
from yoloforge.data.store import Split
from yoloforge.errors import DatasetError
from yoloforge.fingerprints import pretrain_fingerprint
from yoloforge.stages.jobs import after_pretraining
from yoloforge.training.crops import from_boxes
from yoloforge.training.pretraining import pretrain


def test_crops_show_their_class_and_the_background_no_object(easy, tmp_path):
    pictures = from_boxes(Split(easy, "train"), seed=0)
    middles = pictures.decode(64, tmp_path)[:, 32, 32]
    assert pictures.class_count == 3 and np.bincount(pictures.classes)[:2].tolist() == [16, 16]
    for index, colour in enumerate(COLOURS.values()):
        assert np.abs(middles[pictures.classes == index].astype(int) - colour).max() < 10
    assert middles[pictures.classes == 2].max() < 40


def test_a_backbone_learns_a_folder_per_class_and_the_detector_starts_from_it(easy, tmp_path):
    for name in COLOURS:
        for index in range(30):
            box = (name, (index, 10, index + 25, 35))
            picture(tmp_path / "classes" / name / f"set{index % 2}" / f"{index}.JPG", boxes=[box])
    params = PretrainParams(epochs=10, source=str(tmp_path / "classes"), batch=8)
    job = make_job(easy, tmp_path, card=small_card(depth=0.5))
    weights, phases = pretrain(job, params)
    assert [(p.resolution, p.accuracy) for p in phases] == [(64, 1), (128, 1)]
    torch.testing.assert_close(pretrain(job, params)[0].tensors, weights.tensors, rtol=0, atol=0)

    weights.save(tmp_path / "backbone.safetensors")
    network, _ = after_pretraining(job, tmp_path / "backbone.safetensors").first_network()
    torch.testing.assert_close(network.backbone.state_dict(prefix="backbone."), weights.tensors)

    before = pretrain_fingerprint(params)
    (tmp_path / "classes/red/set0/0.JPG").rename(tmp_path / "classes/green/moved.JPG")
    assert pretrain_fingerprint(params) != before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["cat/a.jpg", "dog/b.jpg", "c.jpg"], "has no class"),
        (["Train/cat/a.jpg", "val/cat/b.jpg"], "holds splits"),
        (["cat/a.jpg", "dog/notes.txt"], "two or more classes"),
    ],
)
def test_a_folder_that_is_not_one_of_classes(tmp_path, files, message):
    for file in files:
        write(tmp_path / file, "")
    with pytest.raises(DatasetError, match=message):
        class_folders(tmp_path)
