import os
import time
from dataclasses import fields
from functools import partial

import joblib
import psutil
import pytest
import ray
import torch
from support import CPU, make_job, small_card
from torch import distributed

from yoloforge.cluster.runtime import Share, available, local_ray
from yoloforge.cluster.trials import run_round
from yoloforge.cluster.workers import run_on_workers
from yoloforge.errors import ModelError, ParamsError
from yoloforge.models.families import FAMILIES
from yoloforge.training.checkpoint import Checkpoint
from yoloforge.training.loop import train
from yoloforge.training.validation import Validator


@pytest.fixture(scope="class")
def cpus():
    with local_ray(gpus=0):
        yield


@pytest.fixture(scope="class")
def two_logical_gpus():
    with local_ray(gpus=2):
        yield


def placement():
    """Made here, so that Ray sends the function itself and not this module's name."""

    def report(device):
        together = distributed.get_world_size() if distributed.is_initialized() else 1
        yield {
            "pid": os.getpid(),
            "gpus": ray.get_gpu_ids(),
            "threads": torch.get_num_threads(),
            "of": together,
        }

    return report


def doing(action, job):
    """The job, but that its trial does this first."""

    class Doing(type(job)):
        def first_network(self):
            action()
            return super().first_network()

    return Doing(**{field.name: getattr(job, field.name) for field in fields(job)})


@pytest.mark.usefixtures("cpus")
class TestOnCpus:
    def test_the_api_server_is_not_running(self):
        commands = [
            " ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)
        ]
        assert any("gcs_server" in command for command in commands)
        assert not [command for command in commands if "dashboard/dashboard.py" in command]

    def test_one_worker_gets_every_core(self):
        (worker,) = run_on_workers(placement(), 1)
        assert (worker["gpus"], worker["threads"]) == ([], joblib.cpu_count())

    def test_more_processes_than_cores_still_fit(self):
        cores = available()[0]
        assert 0 < (3 * cores + 1) * Share.of(3 * cores + 1).cpus <= cores

    def test_two_workers_keep_equal_weights_and_learn(self, easy, tmp_path):
        job = make_job(easy, tmp_path, workers=2, epochs=160, val_every=160)

        def work(device):
            from unittest import mock

            from yoloforge.training.step import Step

            with mock.patch.object(Step, "state", autospec=True, side_effect=Step.state) as state:
                list(train(job, device))
            yield {k: v.numpy().tobytes() for k, v in state.call_args.args[0].state().items()}

        first, second = run_on_workers(work, 2)
        assert first == second
        assert Checkpoint.load(job.checkpoint_path).best.val_ap50 > 0.5

        # Case 19, with a worker that has no image to score, and with both scoring some.
        def scores(device):
            for name in ("val", "train"):
                yield name, Validator(job.split(name), 64, tmp_path, 2)(job.best_network())

        alone = {
            n: Validator(job.split(n), 64, tmp_path)(job.best_network()) for n in ("train", "val")
        }
        assert sorted(run_on_workers(scores, 2)) == sorted([*alone.items()] * 2)

    def test_a_failure_in_a_worker_keeps_its_message(self, easy, tmp_path):
        job = make_job(easy, tmp_path, epochs=5, lr=1e30)
        with pytest.raises(ModelError, match=r"^epoch \d: most steps had no finite gradient"):
            list(run_on_workers(partial(train, job), 1))

    def test_case_24_failed_trials_are_named_and_the_rest_go_on_and_all_is_freed(
        self, easy, tmp_path
    ):
        def killed_once():
            if not (flag := tmp_path / "killed").exists():
                flag.touch()
                os.kill(os.getpid(), 9)

        jobs = [
            make_job(easy, tmp_path, epochs=5, lr=1e30),
            doing(lambda: torch.empty(2**58), make_job(easy, tmp_path, seed=1, epochs=5)),
            doing(lambda: os.kill(os.getpid(), 9), make_job(easy, tmp_path, seed=2, epochs=5)),
            doing(killed_once, make_job(easy, tmp_path, seed=3, epochs=5)),
        ]
        failures = run_round(jobs)
        assert failures.keys() == {job.key for job in jobs[:3]}
        for job, words in zip(
            jobs, ["finite gradient", "ran out of memory", "killed"], strict=False
        ):
            assert words in failures[job.key]
        assert len(Checkpoint.load(jobs[3].checkpoint_path).history) == 5
        all_cores = ray.remote(num_cpus=available()[0])(lambda: True)
        assert ray.get(all_cores.remote(), timeout=60)

    def test_each_trial_trains_its_own_shape_as_the_plain_loop_would(self, easy, tmp_path):
        cards = [
            small_card(),
            small_card(depth=0.5, width=0.25, resolution=96),
            small_card(aux=True),
        ]
        jobs = [make_job(easy, tmp_path, card=card, epochs=3) for card in cards]
        assert run_round(jobs, 2) == {}
        for job, card in zip(jobs, cards, strict=True):
            plain = make_job(easy, tmp_path / "plain", card=card, epochs=3)
            first, _ = (progress.epoch for progress in train(plain, CPU, 2) if progress.epoch)
            history = Checkpoint.load(job.checkpoint_path).history
            assert len(history) == 2 and history[0].box_loss == pytest.approx(
                first.box_loss, rel=0.01
            )

    def test_case_21_every_model_trains_as_a_trial_with_and_without_aux(self, easy, tmp_path):
        cards = [
            small_card(name=name, depth=0.1, width=0.02, aux=aux)
            for name in FAMILIES
            for aux in (False, True)
        ]
        run_round(jobs := [make_job(easy, tmp_path, card=card, epochs=1) for card in cards])
        for job in jobs:
            (epoch,), network = Checkpoint.load(job.checkpoint_path).history, job.best_network()
            assert epoch.skipped_steps == 0 < epoch.box_loss
            first = job.first_network()[0]
            unmoved = [k for k, p in network.named_parameters() if p.equal(first.get_parameter(k))]
            assert unmoved == [] and (network.aux is not None) == job.card.aux
            assert not [name for name in network.fused().state_dict() if "aux" in name]


@pytest.mark.usefixtures("two_logical_gpus")
class TestOnGpus:
    def test_each_worker_gets_a_gpu_of_its_own(self):
        if torch.cuda.device_count() == 1:
            pytest.skip("NCCL would look for the second GPU")
        workers = list(run_on_workers(placement(), 2))
        assert sorted(int(gpu) for worker in workers for gpu in worker["gpus"]) == [0, 1]
        assert len({worker["pid"] for worker in workers}) == 2
        assert [worker["of"] for worker in workers] == [2, 2]

    def test_trials_share_the_gpus(self, easy, tmp_path):
        def meet():
            (tmp_path / f"{os.getpid()}.{ray.get_gpu_ids()[0]}.here").touch()
            while len(list(tmp_path.glob("*.here"))) < 3:
                assert time.time() < deadline
                time.sleep(0.1)

        deadline = time.time() + 120
        jobs = [doing(meet, make_job(easy, tmp_path, seed, epochs=1)) for seed in range(3)]
        assert run_round(jobs, per_gpu=2) == {}
        assert {path.suffixes[0] for path in tmp_path.glob("*.here")} == {".0", ".1"}

    def test_more_workers_than_gpus_fail_at_once(self):
        with pytest.raises(ParamsError, match=r"train\.workers is 3.* there are 2"):
            list(run_on_workers(placement(), 3))
