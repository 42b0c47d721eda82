"""Stores a project in a small archive that names no machine, and restores it in any folder.

The project's own path becomes a placeholder. MLflow's SQLite file is stored as SQL, and FiftyOne's
MongoDB as extended JSON, so that the placeholder can be replaced in them too.
"""

import io
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from bson import json_util
from pymongo import MongoClient

ARCHIVE = Path(__file__).with_name("project.tar.xz")
EXPECTED = Path(__file__).with_name("expected.json")

PLACEHOLDER = b"/@PROJECT@"
MLFLOW_DUMP = "mlflow.sql"
VIEWER_DUMP = ".yoloforge/viewer.json"


def dump_mlflow(project):
    """Write the project's MLflow database as SQL."""
    with closing(sqlite3.connect(project / "mlflow.db")) as database:
        (project / MLFLOW_DUMP).write_text("\n".join(database.iterdump()), "utf-8")


def dump_viewer(project, uri):
    """Write every FiftyOne collection of the MongoDB at `uri`, with its indexes."""
    with MongoClient(uri) as client:
        database = client["fiftyone"]
        collections = {
            name: {
                "indexes": list(database[name].list_indexes()),
                "documents": list(database[name].find()),
            }
            for name in sorted(database.list_collection_names())
        }
    text = json_util.dumps(collections, json_options=json_util.CANONICAL_JSON_OPTIONS)
    (project / VIEWER_DUMP).write_text(text, "utf-8")


def pack(project, files, forbidden):
    """Write these files of the project to the archive. Raise if one holds a `forbidden` text."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:xz", preset=9) as archive:  # 9 sees repeated files
        for path in sorted(files):
            content = path.read_bytes().replace(bytes(project), PLACEHOLDER)
            if leaked := [text for text in forbidden if text.encode() in content]:
                raise ValueError(f"{path} holds {leaked}")
            member = tarfile.TarInfo(path.relative_to(project).as_posix())
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    ARCHIVE.write_bytes(packed.getvalue())


def unpack(project):
    """Restore the project in this folder, all but the viewer's database."""
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            path = project / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            content = archive.extractfile(member).read()
            path.write_bytes(content.replace(PLACEHOLDER, bytes(project)))
    with closing(sqlite3.connect(project / "mlflow.db")) as database:
        database.execute("PRAGMA synchronous = OFF")
        database.executescript((project / MLFLOW_DUMP).read_text("utf-8"))
    (project / MLFLOW_DUMP).unlink()
    return project


def restore_viewer(project, uri):
    """Load an unpacked project's FiftyOne collections into the empty MongoDB at `uri`."""
    collections = json_util.loads((project / VIEWER_DUMP).read_text("utf-8"))
    with MongoClient(uri) as client:
        database = client["fiftyone"]
        for name, collection in collections.items():
            database.command("createIndexes", name, indexes=collection["indexes"])
            if collection["documents"]:
                database[name].insert_many(collection["documents"])
