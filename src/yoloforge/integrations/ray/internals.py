"""Every use of Ray's private parts, which are why its minor version is pinned.

Each raises if the name that it relies on has gone. Ray Train's controller imports this module, so
it must not import PyTorch.
"""

import os
import pickle
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import ray
import ray.train
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.exceptions import WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import state, worker_group
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from yoloforge.errors import MachineError

OVERRIDDEN_METHODS: dict[type, tuple[str, ...]] = {
    DataParallelTrainer: ("_create_default_callbacks", "_initialize_and_run_controller"),
    FixedScalingPolicy: ("after_controller_start", "_maybe_send_resource_request"),
}
"""Ray's methods that the classes below override. If one were renamed, nothing would call ours."""

_ABORT_TIMEOUT_S = 2


def require(owner: object, *names: str) -> None:
    """Raise unless a class or module of Ray's has all these attributes."""
    for name in names:
        if not hasattr(owner, name):
            raise _unsupported(f"{getattr(owner, '__name__', owner)}.{name} is missing")


def _unsupported(cause: str) -> MachineError:
    return MachineError(
        f"Ray {ray.__version__} is not supported ({cause}); install the version that yoloforge pins"
    )


@contextmanager
def _patched(owner: object, **replacements: object) -> Iterator[None]:
    """Replace existing attributes for a block."""
    require(owner, *replacements)
    with ExitStack() as stack:
        for name, replacement in replacements.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def _do_nothing(*_args: object, **_kwargs: object) -> None:
    pass


def without_api_server() -> AbstractContextManager[None]:
    """Keep a node that starts in this block from starting Ray's API server.

    That process queries cloud metadata addresses, whatever the settings say. Train and Tune work
    without it.
    """
    return _patched(Node, start_api_server=_do_nothing)


def without_monitors() -> AbstractContextManager[None]:
    """Keep a node that starts in this block from starting the autoscaler and the log forwarder.

    A private Ray needs neither. They take a second of processor time, and a second to stop.
    """
    return _patched(Node, start_monitor=_do_nothing, start_log_monitor=_do_nothing)


@contextmanager
def environment_reread() -> Iterator[None]:
    """Make Ray use the environment's present token, authentication mode and choice of interface.

    It would keep those that it first saw in this process, some of them since it was imported.
    """
    beyond_loopback = os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR].lower() in ("1", "true")
    forget_credentials()
    with _patched(ray_constants, ENABLE_RAY_CLUSTER=beyond_loopback):
        yield


def forget_credentials() -> None:
    """Make Ray read its token and authentication mode anew."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def autoscaler_status() -> str:
    """Return what `ray status` prints, which has one form for both of Ray's autoscalers."""
    # Imported here, so that the controller does not spend 0.2 seconds on it.
    from ray.autoscaler._private.commands import debug_status

    report = _internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS)
    return debug_status(report, b"", address=ray.get_runtime_context().gcs_address)


def has_autoscaler() -> bool:
    """Return whether the cluster may be able to start nodes.

    Without an autoscaler, Ray's status names each node's type after the node's id.
    """
    status = autoscaler_status()
    return not any(f"node_{node['NodeID']}" in status for node in ray.nodes())


def has_pending_nodes() -> bool:
    """Return whether the autoscaler is starting a node."""
    status = autoscaler_status()
    if status.startswith("No cluster status"):
        return False
    if "Pending:" not in status:
        raise _unsupported("its status lists no pending nodes")
    return "(no pending nodes)" not in status


def health_check_cause(error: BaseException) -> BaseException:
    """Return the error that made a worker fail its health check, or else `error` itself."""
    return error.health_check_failure if isinstance(error, WorkerHealthCheckFailedError) else error


class Mailbox:
    """Carries items from the workers to the driver, in the key-value store of Ray's head.

    `ray.util.queue.Queue` would start a process for that. Each sender's items arrive in order.
    """

    def __init__(self, senders: int) -> None:
        self._prefix = f"yoloforge/{secrets.token_hex(8)}/"
        self._senders = senders
        self._sent = 0
        self._received = Counter[int]()

    def send(self, sender: int, items: list[Any]) -> None:
        _internal_kv_put(f"{self._prefix}{sender}/{self._sent}", pickle.dumps(items))
        self._sent += 1

    def receive(self) -> Iterator[Any]:
        """Yield the items that have arrived since the last call."""
        for sender in range(self._senders):
            while batch := _internal_kv_get(key := self._next_key(sender)):
                _internal_kv_del(key)
                self._received[sender] += 1
                yield from pickle.loads(batch)

    def _next_key(self, sender: int) -> str:
        return f"{self._prefix}{sender}/{self._received[sender]}"

    def clear(self) -> None:
        """Delete the items that were never received."""
        _internal_kv_del(self._prefix, del_by_prefix=True)


class _UncoordinatedScalingPolicy(FixedScalingPolicy):
    """A fixed worker count that is not announced to Ray Data's autoscaling coordinator.

    The workers would wait 1.5 seconds for that process to start. An autoscaler sees their
    placement group anyway.
    """

    after_controller_start = _do_nothing
    _maybe_send_resource_request = _do_nothing


class _LocalTrainController(TrainController):
    """The controller of a private Ray, whose workers take over processes that are idle already.

    That saves two seconds. For that they must have no runtime environment, and no other actor may
    come first: Ray's synchronization actor only serves `ray.train.report` and Ray's collectives,
    which workers on one machine do not use.
    """

    async def run(self) -> None:
        no_actor = SimpleNamespace(remote=lambda **_: "no synchronization actor")
        with (
            _patched(
                worker_group,
                get_env_vars_to_propagate=dict,  # every process has inherited them
                SynchronizationActor=SimpleNamespace(options=lambda **_: no_actor),
            ),
            _patched(state, _shutdown_sync_actor=_do_nothing),
        ):
            await super().run()


class BackgroundTrainer(DataParallelTrainer):
    """A Ray Train trainer whose `fit` returns at once, and whose run can be stopped.

    Ray's own `fit` blocks. In a thread it could not be stopped, and once Ray was shut down it would
    start another, with an API server. The base is not `TorchTrainer`, for which the controller
    would spend seconds importing PyTorch.
    """

    def __init__(self, *args: Any, is_local: bool, **kwargs: Any) -> None:
        for owner, names in OVERRIDDEN_METHODS.items():
            require(owner, *names)
        super().__init__(*args, **kwargs)
        self._is_local = is_local

    def _create_default_callbacks(self) -> list[Any]:
        """Return Ray's callbacks, less two that only cost time.

        Without the API server, the cleaner holds up the end of a run for 12 seconds. The other
        starts a process to share out Ray datasets, of which there are none.
        """
        callbacks = super()._create_default_callbacks()
        unused = PlacementGroupCleanerCallback, DatasetsCallback
        return [callback for callback in callbacks if not isinstance(callback, unused)]

    def _initialize_and_run_controller(self, **arguments: Any) -> ray.train.Result:
        """Start the controller on this node, and return an empty result without waiting."""
        scaling_config = arguments["scaling_policy"].scaling_config
        arguments["scaling_policy"] = _UncoordinatedScalingPolicy(scaling_config)
        node_id = ray.get_runtime_context().get_node_id()
        # A local Ray has inherited the variables, and idle processes have no runtime environment.
        runtime_env = {} if self._is_local else {"env_vars": get_env_vars_to_propagate()}
        controller_class: Any = ray.remote(
            _LocalTrainController if self._is_local else TrainController
        )
        self._controller = controller_class.options(
            num_cpus=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False),
            runtime_env=runtime_env,
        ).remote(**arguments)
        self._run = self._controller.run.remote()
        return ray.train.Result(metrics=None, checkpoint=None, error=None, path="")

    def wait(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s` for the run to end, and return whether it has."""
        finished, _ = ray.wait([self._run], timeout=timeout_s)
        return bool(finished)

    def raise_if_failed(self) -> None:
        """Raise what Ray's own `fit` would, once the run has ended."""
        ray.get(self._run)
        if error := ray.get(self._controller.get_result.remote()).error:
            raise error

    def stop(self) -> None:
        """End the controller, and any workers that still run."""
        ray.wait([self._controller.abort.remote()], timeout=_ABORT_TIMEOUT_S)
        ray.kill(self._controller)
