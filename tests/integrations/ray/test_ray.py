import os
import re
import shutil
import time
from contextlib import ExitStack
from dataclasses import astuple, fields
from functools import partial

import joblib
import psutil
import pytest
import ray
import torch
from ray import tune
from support import CPU, easy_dataset, ingest, make_job, small_spec, stopped_at, unusable_gpu
from torch import distributed

from yoloforge.config.catalogue import PUBLISHED
from yoloforge.errors import MachineError, ModelError, ParamsError
from yoloforge.integrations.ray import internals, trials
from yoloforge.integrations.ray.executors import Cluster, Executor
from yoloforge.integrations.ray.resources import WorkerResources
from yoloforge.integrations.ray.runtime import local_ray
from yoloforge.integrations.ray.storage import Storage
from yoloforge.integrations.ray.workers import run_on_workers, train_on_workers
from yoloforge.training.loop import train
from yoloforge.training.validation import Validator


def run_round(*arguments, **options):
    return trials.run_round(Executor(), *arguments, **options)


def on_workers(work, count, executor=None):
    executor = executor or Executor()
    return list(run_on_workers(work, count, executor.worker_resources(count), executor))


def logical_gpu_executor():
    """Return an executor whose workers hold Ray's GPUs, but train on the CPU if none is real."""

    class LogicalGpuResources(WorkerResources):
        device_type = "cuda" if torch.cuda.is_available() else "cpu"

    class LogicalGpuExecutor(Executor):
        def worker_resources(self, workers):
            return LogicalGpuResources(*astuple(super().worker_resources(workers)))

        def trial_resources(self, per_gpu):
            return LogicalGpuResources(*astuple(super().trial_resources(per_gpu)))

    return LogicalGpuExecutor()


def niceness():
    return psutil.Process().nice()


@pytest.fixture(scope="class")
def cpus(tmp_path_factory):
    """Run a Ray on a machine whose one GPU runs no kernel, and yield its node's cache folder."""
    node_cache = tmp_path_factory.mktemp("node")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(node_cache))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with ExitStack() as stack:
            with unusable_gpu():
                stack.enter_context(local_ray())
            yield node_cache


@pytest.fixture(scope="class")
def two_logical_gpus():
    with local_ray(gpus=2):
        yield


def placement():
    """Return work that reports where it runs.

    It is nested, so that Ray sends the function itself and not this module's name.
    """

    def report(device):
        world_size = distributed.get_world_size() if distributed.is_initialized() else 1
        yield {
            "pid": os.getpid(),
            "gpus": ray.get_gpu_ids(),
            "threads": torch.get_num_threads(),
            "world_size": world_size,
        }

    return report


def with_action(action, job):
    """Return a copy of the job that calls `action` before it trains."""

    class JobWithAction(type(job)):
        def initial_network(self):
            action()
            return super().initial_network()

    return JobWithAction(**{field.name: getattr(job, field.name) for field in fields(job)})


@pytest.mark.usefixtures("cpus")
class TestOnCpus:
    def test_neither_the_api_server_nor_a_monitor_is_running(self):
        commands = [
            " ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)
        ]
        assert any("gcs_server" in command for command in commands)
        assert not [command for command in commands if "dashboard/dashboard.py" in command]
        assert not [command for command in commands if "monitor.py" in command]

    def test_ray_listens_only_on_loopback(self):
        addresses = {
            connection.laddr.ip
            for process in psutil.Process().children(recursive=True)
            for connection in process.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN
        }
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}

    def test_a_second_ray_is_refused_and_the_first_goes_on(self):
        with pytest.raises(MachineError, match="connected to a Ray already"), local_ray():
            pass
        assert ray.is_initialized()

    def test_ray_is_not_told_of_a_gpu_that_runs_no_kernel(self):
        assert "GPU" not in ray.cluster_resources()

    def test_more_processes_than_cores_still_fit(self):
        cores = joblib.cpu_count()
        assert 0 < (3 * cores + 1) * Executor().worker_resources(3 * cores + 1).cpus <= cores

    def test_two_workers_train_resume_stop_and_score_as_one_would(self, easy, tmp_path):
        """The checks share one start of the workers, which takes longer than all of them."""

        def jobs(*names, **params):
            return (make_job(easy, tmp_path / name, **params) for name in names)

        (learner,) = jobs("learner", workers=2, epochs=120, val_every=120)
        straight, resumed = jobs("straight", "resumed", workers=2, epochs=6, batch=4)
        stop = stopped_at(14, resumed)
        # With a step to an epoch, a checkpoint's momentum is a multiple of the first gradient.
        one_step = {"batch": 16, "epochs": 1}
        (split,) = jobs("two", workers=2, sync_norm=False, **one_step)
        (synced,) = jobs("two", workers=2, sync_norm=True, **one_step)

        source = easy_dataset(tmp_path / "source", {"train": 4, "val": 5, "test": 1})
        for number in (1, 2, 3):  # so that at each step one worker has no object of its own
            (source / f"labels/train/train{number}.txt").write_text("")
        sparse = ingest(source, tmp_path / "dataset")
        impatient = make_job(sparse, tmp_path, workers=2, batch=4, epochs=200, patience=2)

        def work(device):
            list(stop(device))
            for job in (impatient, learner, straight, resumed, split, synced):
                list(train(job, device))
            distributed.barrier()
            for name in ("val", "train"):  # in val, one worker has no image to score
                yield name, Validator(learner.split(name), 64, tmp_path, 2)(learner.best_network())

        scores = on_workers(work, 2)
        assert learner.checkpoints.latest().best.val_ap50 > 0.5
        assert sorted(scores) == [
            (name, Validator(learner.split(name), 64, tmp_path)(learner.best_network()))
            for name in ("train", "train", "val", "val")
        ]
        stopped = impatient.checkpoints.latest()
        alone = Validator(impatient.split("val"), 64, tmp_path)(impatient.best_network())
        assert len(stopped.history) < 200
        assert alone == (stopped.best.val_ap, stopped.best.val_ap50)
        assert resumed.checkpoints.latest().to_bytes() == straight.checkpoints.latest().to_bytes()

        (passes,) = jobs("one", accumulate=2, **one_step)
        (whole,) = jobs("one", accumulate=1, **one_step)
        list(train(passes, CPU))
        list(train(whole, CPU))
        split, synced, passes, whole = (
            job.checkpoints.latest().step_state for job in (split, synced, passes, whole)
        )
        torch.testing.assert_close(passes["momentum"], split["momentum"], atol=1e-5, rtol=1e-3)
        close = partial(torch.allclose, atol=1e-4, rtol=1e-3)
        assert close(synced["statistics"], whole["statistics"])
        assert not close(split["statistics"], whole["statistics"])

    @pytest.mark.parametrize(
        ("action", "words"),
        [
            (lambda: None, r"^epoch \d: most steps had no finite gradient"),
            (lambda: torch.empty(2**58), r"ran out of memory; raise train\.accumulate"),
        ],
    )
    def test_a_failure_that_would_repeat_ends_the_run_at_once(
        self, easy, tmp_path, capsys, action, words
    ):
        def on_every_core():
            assert torch.get_num_threads() == joblib.cpu_count()
            action()

        job = with_action(on_every_core, make_job(easy, tmp_path, lr=1e30))
        with pytest.raises(ModelError, match=words):
            list(train_on_workers(job, Executor()))
        assert "going on" not in capsys.readouterr().err

    def test_a_killed_worker_is_restarted_at_the_drivers_niceness(self, easy, tmp_path, capsys):
        def killed_once():
            is_first = not (tmp_path / "niceness").exists()
            (tmp_path / "niceness").write_text(str(psutil.Process().nice()))
            if is_first:
                os.kill(os.getpid(), 9)

        job = with_action(killed_once, make_job(easy, tmp_path, epochs=2))
        steps = [progress.steps_done for progress in train_on_workers(job, Executor())]
        assert steps == list(range(1, job.sampler.steps + 1))
        assert "a worker has died; going on" in capsys.readouterr().err
        assert int((tmp_path / "niceness").read_text()) == niceness()

    def test_workers_need_only_a_controller_and_end_when_nobody_reads_their_progress(self):
        def endless(device):
            while True:
                yield os.getpid()
                time.sleep(0.1)

        pids = run_on_workers(endless, 1, Executor().worker_resources(1), Executor())
        worker = psutil.Process(next(pids))
        titles = " ".join(process.name() for process in worker.parent().children())
        assert "TrainController" in titles
        assert not re.search("Synchronization|Coordinator|Queue", titles)
        pids.close()
        worker.wait(30)
        all_cores = ray.remote(num_cpus=joblib.cpu_count())(lambda: True)
        assert ray.get(all_cores.remote(), timeout=60)

    def test_through_a_storage_a_job_goes_on_from_this_machines_checkpoint(
        self, easy, tmp_path, cpus, monkeypatch
    ):
        monkeypatch.setattr(internals, "has_autoscaler", lambda: False)  # a local Ray does not say
        dataset = shutil.copytree(easy, tmp_path / "dataset")
        job, plain = (make_job(dataset, tmp_path / name, epochs=4) for name in ("job", "plain"))
        list(train(plain, CPU))
        list(train(job, CPU, 1))
        shutil.rmtree(job.cache / "decoded")
        storage = Storage(str(tmp_path / "storage"))
        cluster = Cluster(storage)
        shard = storage.upload(job)["train/00000.bin"]
        os.truncate(storage.root / "files" / shard.name, 9)
        assert trials.run_round(cluster, [job]) == {}
        assert job.checkpoints.latest().history[-1].box_loss == pytest.approx(
            plain.checkpoints.latest().history[-1].box_loss, rel=0.05
        )
        timed_epochs = job.checkpoints.folder.with_suffix(".seconds").read_text().split()[::2]
        assert timed_epochs == ["2", "3", "4"]
        assert len(list(cpus.rglob("*.rgb"))) == 2
        assert not list(job.cache.rglob("*.rgb"))
        assert not list((tmp_path / "storage/checkpoints").iterdir())

    def test_failed_trials_are_named_the_rest_go_on_at_the_drivers_niceness_and_all_is_freed(
        self, easy, tmp_path, monkeypatch
    ):
        monkeypatch.setattr("yoloforge.integrations.ray.failures._MAX_STARTS_WITHOUT_PROGRESS", 1)
        in_order = tune.ResultGrid.__getitem__
        monkeypatch.setattr(
            tune.ResultGrid, "__getitem__", lambda grid, n: in_order(grid, range(len(grid))[~n])
        )

        def killed_once():
            if not (tmp_path / "niceness").exists():
                (tmp_path / "niceness").write_text(str(psutil.Process().nice()))
                os.kill(os.getpid(), 9)

        jobs = [
            make_job(easy, tmp_path, epochs=5, lr=1e30),
            with_action(lambda: torch.empty(2**58), make_job(easy, tmp_path, seed=1, epochs=5)),
            with_action(
                lambda: os.kill(os.getpid(), 9), make_job(easy, tmp_path, seed=2, epochs=5)
            ),
            with_action(killed_once, make_job(easy, tmp_path, seed=3, epochs=5)),
        ]
        failures = run_round(jobs)
        assert failures.keys() == {job.key for job in jobs[:3]}
        for job, words in zip(
            jobs, ["finite gradient", "ran out of memory", "killed"], strict=False
        ):
            assert words in failures[job.key]
        assert len(jobs[3].checkpoints.latest().history) == 5
        assert int((tmp_path / "niceness").read_text()) == niceness()
        all_cores = ray.remote(num_cpus=joblib.cpu_count())(lambda: True)
        assert ray.get(all_cores.remote(), timeout=60)

    def test_each_trial_trains_its_own_shape_as_the_plain_loop_would(self, easy, tmp_path):
        specs = [
            small_spec(),
            small_spec(depth=0.5, width=0.25, resolution=96),
            small_spec(aux=True),
        ]
        jobs = [make_job(easy, tmp_path, spec=spec, epochs=3) for spec in specs]
        assert run_round(jobs, 2) == {}
        for job, spec in zip(jobs, specs, strict=True):
            plain = make_job(easy, tmp_path / "plain", spec=spec, epochs=3)
            first, _ = (progress.epoch for progress in train(plain, CPU, 2) if progress.epoch)
            history = job.checkpoints.latest().history
            assert len(history) == 2
            assert history[0].box_loss == pytest.approx(first.box_loss, rel=0.01)

    def test_every_model_trains_as_a_trial_with_and_without_aux(self, easy, tmp_path):
        specs = [
            small_spec(name=name, depth=0.1, width=0.02, aux=aux)
            for name in PUBLISHED
            for aux in (False, True)
        ]
        jobs = [make_job(easy, tmp_path, spec=spec, epochs=1) for spec in specs]
        run_round(jobs)
        for job in jobs:
            (epoch,) = job.checkpoints.latest().history
            network = job.best_network()
            assert epoch.skipped_steps == 0 < epoch.box_loss
            first = job.initial_network()[0]
            unmoved = [k for k, p in network.named_parameters() if p.equal(first.get_parameter(k))]
            if (
                job.spec.head == "yolox"
            ):  # Its boxes and classes learn only on a level with objects.
                idle = {k.split(".")[3] for k in unmoved if ".head.boxes." in k}
                assert len(idle) < 3
                on_idle_level = rf"\.(class_towers|boxes|outputs)\.({'|'.join(idle)})\."
                unmoved = [k for k in unmoved if not re.search(on_idle_level, k)]
            assert unmoved == []
            assert (network.aux is not None) == job.spec.aux
            assert not [name for name in network.fused().state_dict() if "aux" in name]


@pytest.mark.usefixtures("two_logical_gpus")
class TestOnGpus:
    def test_each_worker_gets_a_gpu_of_its_own(self):
        if torch.cuda.device_count() == 1:
            pytest.skip("NCCL would look for the second GPU")
        workers = on_workers(placement(), 2, logical_gpu_executor())
        assert sorted(int(gpu) for worker in workers for gpu in worker["gpus"]) == [0, 1]
        assert len({worker["pid"] for worker in workers}) == 2
        assert [worker["world_size"] for worker in workers] == [2, 2]

    def test_trials_share_the_gpus(self, easy, tmp_path):
        def meet():
            (tmp_path / f"{os.getpid()}.{ray.get_gpu_ids()[0]}.here").touch()
            while len(list(tmp_path.glob("*.here"))) < 3:
                assert time.time() < deadline
                time.sleep(0.1)

        deadline = time.time() + 120
        jobs = [with_action(meet, make_job(easy, tmp_path, seed, epochs=1)) for seed in range(3)]
        assert trials.run_round(logical_gpu_executor(), jobs, per_gpu=2) == {}
        assert {path.suffixes[0] for path in tmp_path.glob("*.here")} == {".0", ".1"}

    def test_more_workers_than_gpus_fail_at_once(self):
        with pytest.raises(ParamsError, match=r"train\.workers is 3.* there are 2"):
            on_workers(placement(), 3)
