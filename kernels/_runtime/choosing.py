"""Decides which of a library's ops go into a graph, and says why the others do not."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from .dataflow import Call
from .dispatch import architecture
from .graphs import GraphTrace
from .host_time import operations, unhidden
from .installed import Installed, installed
from .matching import Finder, Match
from .rewriting import layout
from .signature import LAYOUT

STEPS = "_steps"  # in a library: by graph, the ops that `agent optimize` found not to help there
UNHIDDEN = 'the step is too short to hide its time on the host; mode="reduce-overhead" does'


@dataclass
class Choice:
    """The matches to replace, and by op and reason how many places are left to Inductor."""

    matches: list[Match] = field(default_factory=list)
    misses: Counter[tuple[str, str]] = field(default_factory=Counter)
    unmasked: int = 0  # attentions whose mask gave way to `is_causal`


@dataclass
class Note:
    """What `agent optimize` has found of a graph."""

    left_out: dict[str, str] = field(default_factory=dict)  # by op, the promotion that did not help
    operations: float | None = None  # of a training step that was timed without CUDA graphs

    def has_timed(self, trace: GraphTrace) -> bool:
        """A longer step hides no less of the host's time."""
        return self.operations is not None and operations(trace) >= self.operations


def graph_key(trace: GraphTrace) -> str:
    """The same for a model's step in every process and at every size of its inputs."""
    weights = [node.meta["example_value"] for node in trace.nodes if node.op == "placeholder"]
    shapes = [f"{list(each.shape)} {each.dtype}" for each in weights if isinstance(each, torch.nn.Parameter)]
    return hashlib.sha256(str([shapes, [call.name for call in trace.calls if call.name]]).encode()).hexdigest()[:16]


def note_on(library: Path, trace: GraphTrace, arch: str | None) -> Note:
    latest = max((library / STEPS).glob(f"{graph_key(trace)}-{arch}-*.json"), default=None)
    found = json.loads(latest.read_bytes()) if latest else {}
    return Note(found.get("left_out", {}), found.get("operations"))


def largest(matches: Iterable[Match]) -> list[Match]:
    """Those that do not clash, the ones with most products and calls first."""
    chosen: list[Match] = []
    for match in sorted(matches, key=lambda each: (-products(each), -len(each.place.calls), each.place.at)):
        chosen += [] if any(each.place.clashes(match.place) for each in chosen) else [match]
    return chosen


def products(match: Match) -> int:
    return sum(call.is_product for call in match.place.calls)


def splits_a_fusion(match: Match, taken: Collection[Call]) -> bool:
    """An op with no product can lose more than it gains, if Inductor would fuse it with what feeds or follows it."""

    def is_fused(call: Call | None) -> bool:
        return bool(call and call.name and not call.is_product and call not in taken)

    inside, size = set(match.place.calls), max(each.elements for each in match.place.outputs)
    large = [each.source for each in match.place.inputs.values() if each.elements >= size]
    feeding = [each.call for each in large if each.uses[0][1] in inside]
    following = [{user for _, user in each.source.uses} for each in match.place.outputs]
    return not products(match) and (
        any(map(is_fused, feeding)) or any(not users & inside and all(map(is_fused, users)) for users in following)
    )


def choose(
    trace: GraphTrace,
    library: Path,
    arch: str | None = None,
    always: bool = False,
    without: Collection[str] = (),
    afresh: bool = False,
    whole: GraphTrace | None = None,
    graphed: bool = False,
) -> Choice:
    """`arch` stands in for the tensors' device. With `always`, no op is refused for its times or for the device.

    `afresh` passes over what `agent optimize` has found of this graph, or of the `whole` that it is a checkpoint of.
    The host's time is estimated, unless the step has been or will be timed, or is `graphed`: run as a CUDA graph.
    """
    finder, fitting = Finder(trace), list[Match]()
    devices = {result.example.device for call in trace.calls for result in call.results}
    archs = {device: arch or architecture(device) for device in devices}
    notes = {each: Note() if afresh else note_on(library, whole or trace, each) for each in set(archs.values())}

    def objection(match: Match, op: Installed) -> str | None:
        here = archs[match.place.calls[0].results[0].example.device]
        if notes[here].left_out.get(op.name) == op.seal:
            return "`agent optimize` found that this model's step is no faster with it"
        return op.objection(match.point | {LAYOUT: layout(match)}, here)

    for op in installed(library):
        if op.name in without or not (always or op.archs.keys() & set(archs.values())):
            continue
        for match in finder.find(op):
            why = None if always else objection(match, op)
            finder.misses += [(op.name, why, match.place.calls[-1])] if why else []
            fitting += [] if why else [match]
    chosen = largest(fitting)
    is_timed = afresh or any(note.has_timed(whole or trace) for note in notes.values())
    slow = [] if always or graphed or is_timed else unhidden(trace, chosen)
    chosen = [match for match in chosen if match not in slow]
    taken = {call for match in chosen for call in match.place.calls}
    split = [] if always else [match for match in chosen if splits_a_fusion(match, taken)]
    taken -= {call for match in split for call in match.place.calls}
    misses = Counter((op, why) for op, why, call in finder.misses if call not in taken)
    misses.update((match.op.name, "Inductor fuses those calls with their neighbours") for match in split)
    misses.update((match.op.name, UNHIDDEN) for match in slow)
    return Choice([match for match in chosen if match not in split], misses)
