"""The `torch.library` names that kernels register. In one process, the last to register a name answers for all."""

import re

from agent.workspace import Workspace
from evaluator import Candidate

REGISTERS = re.compile(r"""\b(?:custom_op|triton_op|define)\(\s*(?:\w*name\s*=\s*)?["'](\w+::\w+)""")


def clash(workspace: Workspace, candidate: Candidate) -> str | None:
    """Why this candidate can't be promoted beside the workspace's other kernels, if it can't."""
    names = {name for text in candidate.files.values() for name in REGISTERS.findall(text)}
    for folder in sorted(workspace.root.glob("kernels/*/[0-9]*")) if names else ():
        theirs = (REGISTERS.findall(path.read_text("utf-8", "replace")) for path in folder.rglob("*.py"))
        if not folder.name.endswith(candidate.hash) and (shared := names & set().union(*theirs)):
            return (
                f"It registers {min(shared)} with torch.library, as {folder.relative_to(workspace.root)} does, so one "
                "would run in place of the other. Call the kernel directly: promotion adds the registration."
            )
    return None
