from ray.exceptions import RayActorError

from yoloforge.integrations.ray.failures import RestartPolicy


def test_a_job_is_given_up_only_after_three_starts_in_a_row_that_save_nothing():
    restarts = RestartPolicy(saved_steps=5)
    verdicts = [restarts.should_give_up(RayActorError(), steps) for steps in (5, 5, 9, 9, 9, 9)]
    assert verdicts == [False] * 5 + [True]
    assert RestartPolicy(0).should_give_up(MemoryError(), 9)
