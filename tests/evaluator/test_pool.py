"""Several cards behind one executor: on this machine, and on a Ray cluster of two nodes."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from judging import job

from agent.judging.jobs import in_turn
from evaluator import Contest, InputError, LocalExecutor
from evaluator.executors.choose import visible_cards
from evaluator.executors.pool import Pool
from evaluator.spec.errors import Lost

SLOW = {"def run(x):\n": "import time\n\n\ndef run(x):\n    time.sleep(0.1)\n"}


class Card:
    """The one real evaluator, under another card's name."""

    def __init__(self, executor, name, lives=99):
        self.executor, self.name, self.lives, self.jobs = executor, name, lives, 0

    def send(self, what, about):
        if what == "machine":
            return self.executor.send(what, about) | {"gpu": self.name}
        self.jobs += 1
        if self.jobs > self.lives:
            raise Lost("gone")
        return self.executor.send(what, about)

    def close(self):
        pass


@pytest.mark.parametrize(("visible", "cards"), [("2, 0", ["2", "0"]), ("GPU-1a,-1,3", ["GPU-1a"]), ("", [])])
def test_the_visible_cards(monkeypatch, visible, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert visible_cards() == cards


def test_jobs_go_to_every_card_of_one_type_and_to_no_other(executor):
    cards = [Card(executor, name) for name in ("A100", "H100", "H100")]
    starts, said = [lambda card=card: card for card in cards], []
    broken = [job("relu/plain.py", {"def run(": f"{name} = (\ndef run("}) for name in "ab"]
    with Pool(starts, say=said.append) as pool:
        assert [each.status for each in in_turn(pool, broken)] == ["compile_error"] * 2
        assert [card.jobs for card in cards] == [0, 1, 1] and "using 2 of 3 cards: H100" in said[0]
    assert Pool(starts, gpu="a1").machine().gpu == "A100"
    with pytest.raises(InputError, match="there are A100, H100"):
        Pool(starts, gpu="B200")


def test_a_job_that_loses_every_worker_is_the_machines_fault(executor):
    with Pool([lambda: Card(executor, "H100", lives=0)]) as pool, pytest.raises(Lost):
        pool.evaluate(job("relu/plain.py"))


@pytest.mark.gpu
def test_a_build_from_a_worker_without_a_gpu_is_not_made_again(executor):
    task = job("softmax/online.py", {"def run(": "# new\ndef run("})
    task.contests = [Contest(point=point) for point in task.op.spec.points]
    with LocalExecutor(visible="") as builder:
        packed_builds = builder.send("build", {"job": task.model_dump(), "machine": executor.machine().model_dump()})
    executor.send("receive", packed_builds)
    with ThreadPoolExecutor(1) as beside:
        running, compiled = beside.submit(executor.evaluate, task), set()
        while not running.done():
            with contextlib.suppress(OSError):
                root = Path(psutil.Process(executor.process.pid).cwd())
                compiled |= {*root.glob("builder*"), *root.glob("runner*/triton/*/*.cubin")}
    assert running.result().timed and running.result().compiled and not compiled


@pytest.mark.no_gpu
def test_on_ray_the_verdicts_are_the_same_and_a_node_that_dies_loses_nothing(executor):
    from ray.cluster_utils import Cluster

    from evaluator.executors.cluster import RayPool, on_loopback

    jobs = [job("relu/plain.py", edits) for edits in ({}, {"tl.load": "tl.lod"}, {"tl.load(": "2 * tl.load("})]
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_loopback())
        small = {"num_cpus": 1, "object_store_memory": 2**27, "include_dashboard": False}
        cluster = Cluster(initialize_head=True, head_node_args=small)
        stack.callback(cluster.shutdown)
        second, said = cluster.add_node(**small), []
        pool = stack.enter_context(RayPool(cluster.address, "sm_90", [], said.append, None))
        while pool.builders.size < 2:
            time.sleep(0.1)

        there, here = list(in_turn(pool, jobs)), list(map(executor.evaluate, jobs))

        assert pool.cards == 2 and [each.status for each in there] == ["passed", "compile_error", "wrong"]
        assert [each.model_dump(exclude={"seconds"}) for each in there] == [
            each.model_dump(exclude={"seconds"}) for each in here
        ]
        raylet = psutil.Process(second.all_processes["raylet"][0].process.pid)
        with ThreadPoolExecutor(2) as beside:
            running = [beside.submit(pool.evaluate, job("relu/plain.py", SLOW, timeout=60 + at)) for at in range(2)]
            while not any(works_as("runner", each) for each in raylet.children(recursive=True)):
                assert not all(each.done() for each in running), [each.result() for each in running]
                time.sleep(0.02)
            for each in [*reversed(raylet.children(recursive=True)), raylet]:
                with contextlib.suppress(psutil.Error):
                    each.kill()
        assert [each.result().status for each in running] == ["passed"] * 2
        assert any("a worker was lost" in line for line in said)


def works_as(role, process):
    with contextlib.suppress(psutil.Error):
        return Path(process.cwd()).name.startswith(role)
