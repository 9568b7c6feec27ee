"""Puts Liger's functions, as the ops' rivals.py call them, through the evaluator as candidates for training.

Where PyTorch does arithmetic for one, that is allowed and it is judged again, so that any other fault shows.
"""

import re

import tomlkit

from agent.library.bench import library_rivals
from agent.workspace import find_workspace
from evaluator import Candidate, Executor, Job, LocalExecutor, Op


def verdict(op: Op, liger: Candidate, executor: Executor, allowed: tuple[str, ...] = ()) -> str:
    spec = tomlkit.parse(op.spec_text).unwrap()
    spec.setdefault("training", {})["allow"] = [*op.spec.allow, *allowed]
    lenient = op.model_copy(update={"spec_text": tomlkit.dumps(spec)})
    found = executor.evaluate(Job(op=lenient, candidate=liger, seed=0, timeout=600))
    if (named := re.search(r"`(\w+)` does arithmetic", found.reason)) and named[1] not in allowed:
        return verdict(op, liger, executor, (*allowed, named[1]))
    return f"with PyTorch's {', '.join(allowed) or 'nothing'} allowed: {found.status}. {found.reason}"


def main() -> None:
    workspace = find_workspace()
    with LocalExecutor(workspace.settings.target) as executor:
        for op in map(workspace.op, workspace.op_names()):
            if op.training and (liger := library_rivals(workspace, op).get("liger")):
                print(f"{op.name}, {verdict(op, liger, executor)}", flush=True)


if __name__ == "__main__":
    main()
