import grimp
import pytest

from yoloforge.errors import YoloforgeError
from yoloforge.integrations.fiftyone import database


def test_with_no_mongod_the_viewer_says_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv("FIFTYONE_DATABASE_URI", raising=False)
    monkeypatch.setattr(database.shutil, "which", lambda *_, **__: None)
    with (
        pytest.raises(YoloforgeError, match="conda-forge mongodb"),
        database.fiftyone_database(tmp_path),
    ):
        pass


def test_no_stage_can_reach_fiftyone_or_its_database():
    imports = grimp.build_graph("yoloforge", include_external_packages=True, cache_dir=None)
    viewer = {"fiftyone", database.__name__}
    assert viewer <= imports.find_upstream_modules("yoloforge.cli.servers")
    assert not viewer & imports.find_upstream_modules("yoloforge.stages", as_package=True)
