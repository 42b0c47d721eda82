import pytest

from yoloforge.integrations.ray import resources
from yoloforge.integrations.ray.resources import WorkerResources


@pytest.mark.parametrize(
    ("nodes", "workers", "worker", "trial"),
    [
        ([(2, 0)], 1, (2, 0), (1, 0)),
        ([(2, 0)], 3, (0.66, 0), (1, 0)),
        ([(16, 0), (8, 0)], 3, (8, 0), (2, 0)),
        ([(6, 0), (6, 0)], 3, (3, 0), (1, 0)),
        ([(64, 0), (32, 4), (32, 4), (0, 0)], 8, (8, 1), (4, 0.5)),
        ([(32, 4), (32, 4)], 2, (32, 1), (4, 0.5)),
    ],
)
def test_workers_and_trials_get_the_most_that_fits_the_nodes(
    monkeypatch, nodes, workers, worker, trial
):
    listed = [{"Alive": True, "Resources": {"CPU": cpus, "GPU": gpus}} for cpus, gpus in nodes]
    listed.append({"Alive": False, "Resources": {"CPU": 99}})
    monkeypatch.setattr(resources.ray, "nodes", lambda: listed)
    nodes = resources.worker_nodes()
    assert WorkerResources.for_workers(workers, nodes) == WorkerResources(*worker)
    assert WorkerResources.for_trials(2, nodes) == WorkerResources(*trial)
