import pytest

from yoloforge.errors import YoloforgeError
from yoloforge.integrations.fiftyone import database
from yoloforge.stages.fingerprint import STAGES
from yoloforge.utils.code_hash import code_fingerprint


def test_case_28_with_no_mongod_the_viewer_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv("FIFTYONE_DATABASE_URI", raising=False)
    monkeypatch.setattr(database.shutil, "which", lambda *_, **__: None)
    with (
        pytest.raises(YoloforgeError, match="conda-forge mongodb"),
        database.fiftyone_database(tmp_path),
    ):
        pass


def test_case_28_no_stage_can_reach_fiftyone_or_its_database():
    def reaches(module):
        return {"fiftyone", "yoloforge/integrations/fiftyone/database.py"} & code_fingerprint(
            module
        ).keys()

    assert len(reaches("yoloforge.cli.servers")) == 2
    assert [stage for stage in STAGES if reaches(f"yoloforge.stages.{stage}")] == []
