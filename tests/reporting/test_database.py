import pytest

from yoloforge.errors import YoloforgeError
from yoloforge.reporting import database


def test_with_no_mongod_the_viewer_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv("FIFTYONE_DATABASE_URI", raising=False)
    monkeypatch.setattr(database.shutil, "which", lambda *_, **__: None)
    with (
        pytest.raises(YoloforgeError, match="conda-forge mongodb"),
        database.fiftyone_database(tmp_path),
    ):
        pass
