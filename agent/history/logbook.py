"""An iteration in words: its lines in LOG.md, in the terminal and in its commit message."""

import re
import textwrap

from agent.history.record import Summary

WIDTH = 110
OUTDATED = "Judged under an earlier spec: its figures no longer compare."
GUARDS = {
    "contiguous": "gives it contiguous copies of strided or expanded inputs",
    "aligned": "gives it aligned copies of unaligned inputs",
    "nonempty": "runs the reference on empty inputs",
    "int32": "runs the reference from 2**31 elements on",
    "no_graph": "runs the reference while a CUDA graph is captured",
    "nondeterministic": "runs the reference where deterministic algorithms are asked for",
    "no_gradient": "runs it only where no gradient is needed",
    "no_compile": "runs the reference under torch.compile where a gradient is needed",
}
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Text from models and users must not drive a terminal."""
    return CONTROL.sub("\ufffd", text)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count} {one if count == 1 else many or one + 's'}"


def guarded(limit: str) -> str:
    return f"Right within the limit `{limit}`: the promoted op {GUARDS.get(limit, 'guards it')}."


def figures(iteration: Summary) -> str:
    """The best baseline comes first: a gain over a weak champion alone would flatter."""
    if not iteration.speedup:
        return "" if iteration.status == "passed" else iteration.status
    parts = [f"{iteration.over_baseline[1]:.2f}x {iteration.over_baseline[0]}"] if iteration.over_baseline else []
    gain = iteration.speedup
    parts.append(f"{gain.ratio:.2f}x over {', '.join(iteration.over)} ({gain.low:.2f}-{gain.high:.2f})")
    return ", ".join(parts + ([f"{iteration.roofline:.0%} of roofline"] if iteration.roofline else []))


def headline(iteration: Summary) -> str:
    return f"{iteration.name:<8} {iteration.verdict:<8} {figures(iteration)}".rstrip()


def notes(iteration: Summary) -> list[str]:
    idea = textwrap.shorten(iteration.idea, 600, placeholder=" ...")
    eager = "judged in eager calls" if iteration.objective == "eager" else ""
    predicted = f", predicted {iteration.predicted_gain:.2f}x" if iteration.predicted_gain else ""
    about = ", ".join(filter(None, [iteration.author, iteration.language, iteration.change, eager])) + predicted
    paragraphs = [f"{idea} [{about}]".strip(), *iteration.reason.splitlines(), *iteration.flags]
    paragraphs += map(guarded, iteration.limits) if iteration.status == "passed" else []
    return [line for text in paragraphs for line in textwrap.wrap(printable(text), WIDTH, break_on_hyphens=False)]


def summary(iteration: Summary) -> str:
    return "\n".join([headline(iteration), *(f"         {line}" for line in notes(iteration))])
