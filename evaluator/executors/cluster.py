"""The pool on Ray: a warm actor for each GPU, and actors without one that compile. They share no disk with us."""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from evaluator.executors.local import LocalExecutor
from evaluator.executors.pool import PATIENCE_SECONDS, Pool
from evaluator.spec.errors import InputError, Lost, MachineError

CORES_A_BUILDER = 8


class HostedExecutor:
    """What an actor holds. Faults travel as data, so that an exception can only mean that the actor is lost."""

    def __init__(self, target: str, hidden: list[Path], visible: str | None) -> None:
        self.executor = LocalExecutor(target, [path for path in hidden if path.exists()], visible=visible)

    def send(self, what: str, about: Any) -> tuple[str, Any]:
        try:
            return "", self.executor.send(what, about)
        except (InputError, MachineError) as error:
            return type(error).__name__, str(error)


class Actor:
    """A pool's worker that lives in a Ray actor."""

    def __init__(self, target: str, hidden: Sequence[Path], node: str | None) -> None:
        """With a node it gets no GPU, and runs there; without one, wherever a GPU is free."""
        place = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)} if node else {"num_gpus": 1}
        remote: Any = ray.remote(HostedExecutor)
        self.handle = remote.options(num_cpus=0, **place).remote(target, list(hidden), "" if node else None)
        self.patience: float | None = PATIENCE_SECONDS  # for its start; the evaluator bounds each job

    def send(self, what: str, about: Any) -> Any:
        try:
            fault, answer = ray.get(self.handle.send.remote(what, about), timeout=self.patience)
        except ray.exceptions.RayError as error:
            lines = str(error).strip().splitlines()
            raise Lost(" ".join(dict.fromkeys(lines[:1] + lines[-1:]))) from None
        self.patience = None
        if fault:
            raise {"InputError": InputError, "Lost": Lost}.get(fault, MachineError)(answer)
        return answer

    def close(self) -> None:
        if ray.is_initialized():
            ray.kill(self.handle)


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """For starting a cluster here. Even with statistics off, Ray's dashboard process would probe clouds' addresses."""
    with (
        mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


class RayPool(Pool):
    """A pool over the GPUs of a Ray cluster."""

    def __init__(
        self, address: str, target: str, hidden: Sequence[Path], say: Callable[[str], None], gpu: str | None
    ) -> None:
        options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
        options |= {"include_dashboard": False} if address == "local" else {}
        try:
            with on_loopback() if address == "local" else contextlib.nullcontext():
                ray.init(address, **options)
        except (ConnectionError, ValueError, RuntimeError) as error:
            raise MachineError(f"no Ray cluster answers at {address}: {error}") from None
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        actor, count = functools.partial(Actor, target, hidden), int(sum(each.get("GPU", 0) for each in nodes.values()))
        working = [node for node, each in nodes.items() if each.get("CPU")] or list(nodes)
        cards = [functools.partial(actor, node) for node in ([None] * count or working)]
        spare = [node for node in working if not nodes[node].get("GPU")] or working
        places = [
            node
            for turn in range(len(cards))
            for node in spare
            if turn < max(1, nodes[node].get("CPU", 0) // CORES_A_BUILDER)
        ]
        super().__init__(cards, [functools.partial(actor, node) for node in places[: 2 * len(cards)]], say, gpu)

    def close(self) -> None:
        super().close()
        ray.shutdown()
