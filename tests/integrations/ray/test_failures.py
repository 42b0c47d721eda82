from ray.exceptions import RayActorError

from yoloforge.integrations.ray.failures import Restarts


def test_a_job_is_given_up_only_after_three_starts_in_a_row_that_save_nothing():
    restarts = Restarts(saved_steps=5)
    verdicts = [restarts.is_hopeless(RayActorError(), steps) for steps in (5, 5, 9, 9, 9, 9)]
    assert verdicts == [False] * 5 + [True]
    assert Restarts(0).is_hopeless(MemoryError(), 9)
