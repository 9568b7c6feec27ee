"""A survey as text and as JSON."""

from typing import Any

from agent.history import logbook
from agent.library.survey import Survey
from agent.prompt.holes import holes, surveyed
from agent.report.tables import table
from evaluator import BASELINE, Point


def rows(survey: Survey, points: list[Point]) -> list[dict[str, Any]]:
    """`speeds` are over PyTorch, and lack the champions that have no figure at that size."""
    spec, kernels = survey.op.spec, survey.routes.kernels
    return [
        {
            "size": label,
            "speeds": {name: kernel.survey[label] for name, kernel in kernels.items() if label in kernel.survey},
            "serving": serving,
        }
        for label, serving in zip(map(spec.label, points), survey.routes.champions(spec, points), strict=True)
    ]


def as_data(survey: Survey) -> dict[str, Any]:
    return {
        "op": survey.op.name,
        "arch": survey.arch,
        "iter": survey.iteration.iter if survey.iteration else None,
        "faults": [{"kernel": each.subject, "status": each.status, "reason": each.reason} for each in survey.faults],
        "summary": holes(survey.op.spec, survey.routes),
        "sizes": rows(survey, survey.asked or surveyed(survey.op.spec, survey.routes)),
    }


def survey_page(survey: Survey) -> str:
    op, names = survey.op, list(survey.routes.kernels)
    lines = [
        f"{op.name}\n{logbook.summary(survey.iteration)}" if survey.iteration else f"{op.name}: nothing was timed."
    ]
    if asked := rows(survey, survey.asked):
        cells = [
            [row["size"], row["serving"], *(f"{row['speeds'][n]:.2f}x" if n in row["speeds"] else "-" for n in names)]
            for row in asked
        ]
        lines += [table(["size", "served by", *names], cells, left=2), "Speeds are over PyTorch."]
        if not survey.faults and not all(row["speeds"] for row in asked):
            lines.append("A size with no figure is too large for this card, or PyTorch fails there.")
        left_open = any(row["serving"] == BASELINE for row in asked)
    else:
        lines += (summary := holes(op.spec, survey.routes))
        left_open = bool(summary)
    if left_open:
        lines.append(f"To have kernels written for such a size, add it as a workload in ops/{op.folder}/spec.toml.")
    return "\n".join(lines + [f"{each.status}: {op.name} {each.subject}: {each.reason}" for each in survey.faults])
