"""All that decides a training run."""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from yoloforge.config.schema import ClusterParams, TrainParams
from yoloforge.data.shards import Split
from yoloforge.models.convert.transfer import Transfer, matching_classes
from yoloforge.models.network import Network, as_input
from yoloforge.models.spec import ModelSpec
from yoloforge.models.weights import Weights
from yoloforge.training.checkpoint import CheckpointStore
from yoloforge.training.init_weights import StartingWeights, initial_network
from yoloforge.training.key import data_key
from yoloforge.training.loader.cached_dataset import CachedDataset
from yoloforge.training.loader.sampler import Sampler
from yoloforge.training.optim.schedule import Schedule
from yoloforge.utils.files import digest

_SAMPLE_IMAGES = 16


@dataclass(frozen=True, kw_only=True)
class Job:
    """A training: its data, model, settings and seed.

    Paths are absolute, since workers run in other folders.
    """

    dataset: Path
    cache: Path
    spec: ModelSpec
    params: TrainParams
    seed: int
    code: str
    """A hash of the training code and its libraries, from `code_key`."""
    start: StartingWeights | None = None
    scored_epochs: tuple[int, ...] = ()
    """The epochs to validate after, in place of `params.val_every`."""
    left_out: tuple[int, ...] = ()
    """The positions of the training images that it does not learn from."""
    checkpoint_seconds: float = ClusterParams.checkpoint_seconds

    def is_scored(self, epoch: int) -> bool:
        """Return whether an epoch is validated. They are counted back from the last."""
        return epoch in (self.scored_epochs or range(self.params.epochs, 0, -self.params.val_every))

    def is_finished(self) -> bool:
        """Return whether the cache has this training's result."""
        return self.checkpoints.latest().has_reached(self.params.epochs, self.params)

    def split(self, name: str) -> Split:
        return Split(self.dataset, name)

    def cached_dataset(self, name: str) -> CachedDataset:
        whole = CachedDataset.of(self.split(name), self.spec.resolution, self.cache)
        return whole.without(self.left_out) if name == "train" and self.left_out else whole

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler.of(self.params, self.spec, len(self.cached_dataset("train")), self.seed)

    @property
    def schedule(self) -> Schedule:
        return Schedule.of(self.params, self.sampler.steps)

    @property
    def shortfall(self) -> str | None:
        """A warning, if the run is too short to learn much."""
        return self.schedule.shortfall(from_detector=bool(self.start and self.start.spec.classes))

    @cached_property
    def dataset_hash(self) -> str:
        """A hash of the train and val splits, names and all."""
        return digest([self.split(name).digest for name in ("train", "val")])

    @cached_property
    def key(self) -> str:
        """A hash of all that decides the weights, and of nothing else, such as a class's name."""
        data = [data_key(self.split(name)) for name in ("train", "val")]
        spec = asdict(self.spec) | {"classes": len(self.spec.classes), "head": self.spec.head}
        params = asdict(self.params), self.params.loss.assigner_for(self.spec.head)
        start = self.start and (self.start.digest, matching_classes(self.start.spec, self.spec))
        return digest(
            data, spec, params, start, self.seed, self.scored_epochs, self.left_out, self.code
        )

    @property
    def checkpoints(self) -> CheckpointStore:
        return CheckpointStore(self.cache / "checkpoints" / self.key)

    def decode_images(self) -> None:
        for name in ("train", "val"):
            self.cached_dataset(name).fill_cache()

    def initial_network(self) -> tuple[Network, Transfer]:
        train = self.cached_dataset("train")
        sample = train.read(range(0, len(train), math.ceil(len(train) / _SAMPLE_IMAGES)))
        return initial_network(self.spec, self.seed, self.start, as_input(sample))

    def best_network(self) -> Network:
        return Weights(self.spec, self.checkpoints.latest().best_weights).network()
