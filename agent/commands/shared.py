"""What several commands have in common."""

import contextlib
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from agent.commands.terminal import Progress, tell
from agent.workspace import Workspace, find_workspace
from evaluator import OFFERED, InputError, JudgeClient, LocalExecutor, Op, local_cards, on_ray, why_no_gpu

if TYPE_CHECKING:
    from agent.proposers.base import Proposal

Language = StrEnum("Language", list(OFFERED))  # type: ignore[misc]


class Objective(StrEnum):
    """The choices of `--objective`."""

    gpu = "gpu"
    eager = "eager"


Aim = Annotated[Objective | None, typer.Option("--objective", help="eager counts host time too. Default: the setting.")]
OpName = Annotated[str, typer.Option("--op", help="The op, as `agent ops` lists it.")]
SomeOps = Annotated[list[str] | None, typer.Option("--op", help="Only this op; may be repeated.")]
Paths = Annotated[
    list[Path], typer.Argument(help="Source files, folders of them, saved replies, solution JSON, or a ModelNew.")
]
Ray = Annotated[str | None, typer.Option("--ray", help="Evaluate on a Ray cluster: its address, or `local`.")]
Card = Annotated[str | None, typer.Option("--gpu", help="Use the cards with this in their name, where they differ.")]
NoMoreMemory = Annotated[
    bool, typer.Option("--no-more-memory", help="In training, a win may take no more memory than the champion.")
]
AsJson = Annotated[bool, typer.Option("--json", help="One JSON object a line.")]
Replace = Annotated[bool, typer.Option("--replace", help="Overwrite files that differ.")]
Lang = Annotated[Language | None, typer.Option("--lang", help="Keep to this language.", case_sensitive=False)]


def write_out(out: Path, files: dict[str, bytes], replace: bool) -> None:
    changed = [name for name, data in files.items() if (out / name).exists() and (out / name).read_bytes() != data]
    if changed and not replace:
        raise InputError(f"{out / changed[0]} exists, and differs. Choose another --out, or pass --replace")
    for name, data in files.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_bytes(data)


def read_proposals(paths: list[Path], author: str, op: Op, executor: JudgeClient) -> list["Proposal"]:
    """Sources with nothing to call are bad usage. A reply without it is the model's failure, and is judged."""
    from agent.formats.submissions import read_proposal

    proposals = [read_proposal(path, author, op, executor) for path in paths]
    for path, each in zip(paths, proposals, strict=True):
        if each.candidate and each.reply is None and (problem := each.candidate.missing_entry(list(op.spec.args))):
            raise InputError(f"{path}: {problem}")
    return proposals


def workspace_for(objective: Objective | None, no_more_memory: bool = False) -> Workspace:
    workspace = find_workspace()
    chosen: dict[str, object] = {"objective": objective.value} if objective else {}
    chosen |= {"no_more_memory": True} if no_more_memory else {}
    return Workspace(workspace.root, workspace.settings.model_copy(update=chosen))


@contextlib.contextmanager
def evaluator_for(
    workspace: Workspace, subject: str, ray: str | None = None, gpu: str | None = None, every: bool = False
) -> Iterator[tuple[JudgeClient, Progress]]:
    """With `every`, on all of this machine's cards, or of the cluster's."""
    target, hidden = workspace.settings.target, [workspace.root]
    with Progress(subject) as progress:
        if ray:
            executor = on_ray(ray, target, hidden, tell, gpu)
        else:
            executor = local_cards(target, hidden, progress, gpu) if every else LocalExecutor(target, hidden, progress)
        with executor:
            if not ray and (why := why_no_gpu()) and not executor.machine().gpu:
                tell(f"No GPU can be used. {why}")
            yield executor, progress
