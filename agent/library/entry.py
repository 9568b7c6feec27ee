"""Renders an op's entry point, kernels/<op>/__init__.py."""

import textwrap

from agent.history.logbook import printable
from agent.templating import render_template
from agent.workspace import Workspace
from evaluator import RUNTIME_VERSION, Op, Spec

WIDTH = 120


def sizing(spec: Spec) -> list[str]:
    """The tensors whose shapes, with the scalars, fix every axis of a call."""
    known, names = set(spec.args), []
    for name, arg in spec.tensors.items():
        if not arg.optional and (new := {axis for axis in spec.free if axis in (arg.shape or [])} - known):
            known |= new
            names.append(name)
    return names


def in_docstring(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"""', "'''")


def entry_point(workspace: Workspace, op: Op) -> str:
    spec = op.spec
    optional = [arg.none_means is not None or arg.optional for arg in spec.args.values()]
    parameters, described = [], []
    for at, (name, arg) in enumerate(spec.args.items()):
        annotation = (arg.type or "torch.Tensor") + (" | None" if optional[at] else "")
        parameters.append(f"{name}: {annotation}" + (" = None" if all(optional[at:]) else ""))
        if name in spec.tensors:
            dtype = spec.signature["args"][name]["dtype"]
            shape = ", ".join(
                str(spec.axes[dim] if dim in spec.axes.keys() - spec.free else dim) for dim in arg.shape or []
            )
            text = f"[{shape}], {' or '.join(spec.dtypes.get(dtype, [dtype]))}" + (
                ", written in place" if arg.in_place else ", or None" if arg.optional else ""
            )
            text += (
                f", with {'no value twice in a row' if arg.distinct == 'rows' else 'no value twice'}"
                if arg.distinct
                else ""
            )
            text += ", constant" if arg.constant else ""
            text += f"; it may hold {' and '.join(map(str, arg.sentinels))}" if arg.sentinels else ""
        elif arg.type == "str":
            text = in_docstring(" or ".join(map(repr, arg.values)))
        else:
            text = f"{arg.type}" + (f"; None means {arg.none_means}" if optional[at] else "")
        described.append(f"{name}: {text}.")
    summary = textwrap.fill(printable(" ".join(spec.description.split())), 112, subsequent_indent="    ")
    text = render_template(
        "training_entry.py.j2" if op.training else "entry.py.j2",
        base=op.folder,
        trained=workspace.op(op.for_training.name) if spec.gradients else None,
        op=op.name,
        package=workspace.settings.package,
        spec=spec,
        summary=in_docstring(summary) or f"The op {op.name}.",
        runtime_version=RUNTIME_VERSION,
        parameters=parameters,
        described=described,
        sizing=sizing(spec),
        required=[name for name in spec.tensors if name not in spec.optional],
        fresh=[name for name in spec.returns if name not in spec.args],
        twin=f"{op.name}_" in workspace.op_names(),
    )
    is_wide = max(map(len, text.splitlines())) > WIDTH  # some lines have all of an op's arguments
    return f"# ruff: noqa: E501\n{text}" if is_wide else text
