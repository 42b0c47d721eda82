"""The folder or bucket through which the driver and the nodes hand each other files.

files/NAME            labels, shards and starting weights, named by their content
checkpoints/KEY/      the checkpoints of jobs that are under way
ray/                  Ray's temporary files
"""

import os
import secrets
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from platformdirs import user_cache_path
from pyarrow import fs

from yoloforge.data.shards import Split, shard_path
from yoloforge.training.checkpoint import CheckpointStore
from yoloforge.training.job import Job
from yoloforge.utils import console
from yoloforge.utils.files import atomic_write, digest

_START_FILE = "start.safetensors"


class StoredFile(NamedTuple):
    """A file in the storage, with its size in bytes."""

    name: str
    size: int


Manifest = Mapping[str, StoredFile]
"""The files that a job reads, by their paths in the dataset."""


@dataclass(frozen=True)
class Storage:
    """A folder or an S3 prefix that the driver and every node can read and write.

    It holds no credentials: each process finds its own, in its environment.
    """

    location: str

    @property
    def root(self) -> Path:
        return Path(self.location.removeprefix("s3://"))

    @property
    def is_s3(self) -> bool:
        return self.location.startswith("s3://")

    @property
    def filesystem(self) -> fs.FileSystem:
        return _s3() if self.is_s3 else fs.LocalFileSystem()

    def files(self, folder: Path) -> set[StoredFile]:
        selector = fs.FileSelector(str(folder), allow_not_found=True)
        files = self.filesystem.get_file_info(selector)
        return {StoredFile(file.base_name, file.size) for file in files}

    @contextmanager
    def atomic_write(self, path: Path) -> Iterator[str]:
        """Yield a temporary path to write, which becomes `path` if the block succeeds.

        S3 needs this too, since it would store a stream that breaks off.
        """
        if not self.is_s3:
            with atomic_write(path) as local_draft:
                yield str(local_draft)
            return
        draft = str(path.with_name(f".{secrets.token_hex(8)}"))
        try:
            yield draft
            self.filesystem.move(draft, str(path))
        except BaseException:
            with suppress(OSError):
                self.filesystem.delete_file(draft)
            raise

    def write(self, path: Path, content: bytes) -> None:
        with self.atomic_write(path) as draft, self.filesystem.open_output_stream(draft) as stream:
            stream.write(content)

    def remove(self, folder: Path) -> None:
        """Delete a folder if possible. One that is left does no harm."""
        with suppress(OSError):
            self.filesystem.delete_dir(str(folder))

    def checkpoint_store(self, job: Job) -> CheckpointStore:
        return _RemoteCheckpointStore(self, self.root / "checkpoints" / job.key)

    def upload(self, job: Job) -> Manifest:
        """Upload those of a job's files that are missing or cut short, and return all their names.

        Files are named by their content, so a label edit sends no image again.
        """
        names = _dataset_files(job.dataset, job.dataset_hash)
        sources = {relative: (name, job.dataset / relative) for relative, name in names.items()}
        if job.start:
            sources[_START_FILE] = job.start.digest, job.start.path
        manifest = {
            relative: StoredFile(name, path.stat().st_size)
            for relative, (name, path) in sources.items()
        }
        stored = self.files(self.root / "files")
        missing = [sources[relative] for relative, file in manifest.items() if file not in stored]
        for name, path in console.track(missing, "Sending files to the storage", len(missing)):
            with self.atomic_write(self.root / "files" / name) as draft:
                _copy(fs.LocalFileSystem(), str(path.resolve()), self.filesystem, draft)
        return manifest

    def download(self, job: Job, manifest: Manifest) -> Job:
        """Download a job's files into this node's cache, and return the job with those paths."""
        home = user_cache_path("yoloforge")
        # With one cache for each project, newly decoded images replace the old.
        cache = home / "projects" / digest(str(job.cache))
        dataset = cache / digest(manifest)
        with FileLock(home / "files.lock"):
            for relative, (name, size) in manifest.items():
                file = home / "files" / name
                if not (file.exists() and file.stat().st_size == size):
                    with atomic_write(file) as draft:
                        source = str(self.root / "files" / name)
                        _copy(self.filesystem, source, fs.LocalFileSystem(), str(draft))
                link = dataset / relative
                if not link.is_symlink():
                    link.parent.mkdir(parents=True, exist_ok=True)
                    link.symlink_to(file)
        start = job.start and replace(job.start, path=dataset / _START_FILE)
        return replace(job, dataset=dataset, cache=cache, start=start)


@cache
def _dataset_files(dataset: Path, _dataset_hash: str) -> dict[str, str]:
    """Return the storage's name for each label file and shard, by its path in the dataset."""
    manifest = {}
    for split in (Split(dataset, name) for name in ("train", "val")):
        manifest[f"{split.name}.json"] = split.digest
        contents = defaultdict(list)
        for entry in split.images:
            contents[entry["shard"]].append((entry["offset"], entry["sha256"]))
        for shard, images in contents.items():
            manifest[str(shard_path(Path(split.name), shard))] = digest(images)
    return manifest


def _copy(origin: fs.FileSystem, source: str, destination: fs.FileSystem, target: str) -> None:
    fs.copy_files(source, target, source_filesystem=origin, destination_filesystem=destination)


@cache
def _s3() -> fs.FileSystem:
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(region=region, endpoint_override=os.environ.get("AWS_ENDPOINT_URL"))


class _RemoteCheckpointStore(CheckpointStore):
    """A job's checkpoints, kept in the storage."""

    def __init__(self, storage: Storage, folder: Path) -> None:
        super().__init__(folder)
        self._storage = storage

    def _list(self) -> list[str]:
        return [file.name for file in self._storage.files(self.folder)]

    def _read(self, name: str) -> bytes:
        with self._storage.filesystem.open_input_stream(str(self.folder / name)) as stream:
            return stream.read()

    def _write(self, name: str, content: bytes) -> None:
        self._storage.write(self.folder / name, content)

    def _delete(self, name: str) -> None:
        self._storage.filesystem.delete_file(str(self.folder / name))
