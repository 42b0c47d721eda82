import pytest

from yoloforge.errors import ModelError
from yoloforge.training import checkpoint
from yoloforge.training.checkpoint import Checkpoint, CheckpointStore


def test_a_checkpoint_of_another_format_is_refused_and_kept(tmp_path, monkeypatch):
    store = CheckpointStore(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 99)
        name = store.put(Checkpoint(steps=5))
    with pytest.raises(ModelError, match=r"has format 99, and this reads \d+; .*delete the folder"):
        store.latest()
    assert (tmp_path / name).exists()
