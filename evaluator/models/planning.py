"""Makes a plan of a script: the workspace's ops wherever they match, and new ones for the other regions."""

import itertools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from evaluator.models import costs
from evaluator.models.capture import Captured, capture
from evaluator.models.cutting import place_of
from evaluator.models.optimizers import OptimizerClock
from evaluator.models.records import Left, Plan, Planned, PlanOrder
from evaluator.models.regions import LOOKUPS, Cutter, Region, components, obstacle
from evaluator.models.writing import Writer
from evaluator.runtime.choosing import largest, splits_a_fusion
from evaluator.runtime.dataflow import Call
from evaluator.runtime.host_time import IN_TRAINING
from evaluator.runtime.matching import Finder, Match, Sought
from evaluator.runtime.places import Misfit
from evaluator.runtime.rewriting import layout
from evaluator.runtime.views import Sizes, plain
from evaluator.shared.reference import Reference
from evaluator.spec.errors import InputError
from evaluator.spec.op import TRAINING, Op
from evaluator.spec.schema import Spec

MOST_WORKLOADS = 4


@dataclass(eq=False)
class Entry:
    """An op of the plan. A new one has the text that it is to be written with."""

    sought: Sought
    spec: dict[str, Any] | None = None
    reference: str | None = None


def sought_of(op: Op) -> Sought:
    reference = Reference(op, torch.device("cpu")).module.run
    return Sought(op.name, op.spec.signature, reference, op.spec.points, op.spec.gradients if op.training else ())


def feeders(calls: list[Call]) -> set[Call]:
    return {producer for call in calls for producer in call.producers}


def model_name(step: str) -> str:
    """Of ViTForImageClassification, vit."""
    stem = re.sub(r"(For[A-Z]\w*|LMHeadModel|Model)$", "", step) or step
    return re.sub(r"^[^a-z]+|[^a-z0-9]+", "", stem.lower()) or "model"


class Planner:
    """`matches` has, for each graph, the places of the plan so far."""

    def __init__(self, graphs: list[Captured], order: PlanOrder) -> None:
        self.graphs, self.order, self.left = graphs, order, Counter[tuple[tuple[str, ...], str]]()
        self.finders = {graph: Finder(graph.trace) for graph in graphs}
        self.matches: dict[Captured, list[Match]] = {graph: [] for graph in graphs}
        self.entries: dict[str, Entry] = {}
        self.refused: set[Call] = set()
        self.problems: list[str] = []
        for op in order.ops:
            try:
                self.entries[op.name] = Entry(sought_of(op))
            except InputError:  # the commands that work on that op say what is wrong with it
                continue

    def plan(self) -> Plan:
        edits = self.order.edits
        for graph in self.graphs:
            self.use_known(graph)
        for graph in self.graphs:
            for region in Cutter(graph.trace, self.taken(graph)).cut():
                self.make(graph, region)
        named = {*edits.drop, *edits.split, *itertools.chain(*edits.join)}
        for name in edits.split:
            self.split(name)
        for names in edits.join:
            self.join(names)
        for graph in self.graphs:
            for match in self.remove(graph, lambda match: match.op.name in edits.drop):
                self.leave(match.place.calls, "you dropped it")
            self.name_the_rest(graph)
        used = dict.fromkeys(match.op.name for matches in self.matches.values() for match in matches)
        return Plan(
            graphs=len(self.graphs),
            ops=sorted(map(self.planned, used), key=lambda each: -each.gain),
            left=[Left(operations=list(names), places=count, reason=why) for (names, why), count in self.left.items()],
            problems=[f"the plan has no op {name!r}" for name in sorted(named - self.entries.keys())] + self.problems,
        )

    def taken(self, graph: Captured) -> set[Call]:
        return {call for match in self.matches[graph] for call in match.place.calls}

    def use_known(self, graph: Captured) -> None:
        found = (match for entry in list(self.entries.values()) for match in self.finders[graph].find(entry.sought))
        chosen = largest(found)
        taken = {call for match in chosen for call in match.place.calls}
        regions = [set(region.calls) for region in Cutter(graph.trace).cut()]
        self.matches[graph] = [
            match for match in chosen if set(match.place.calls) in regions or not splits_a_fusion(match, taken)
        ]

    def leave(self, calls: Iterable[Call], why: str) -> None:
        calls = list(calls)
        self.left[
            tuple(
                dict.fromkeys(call.name or str(call.node and call.node.name).rstrip("_0123456789") for call in calls)
            ),
            why,
        ] += 1
        self.refused.update(calls)

    def make(self, graph: Captured, region: Region) -> None:
        """An op for a region, unless there is one. It is looked for as the backend will, to show that it fits."""
        try:
            found = self.known_at(graph, region) or self.new_at(graph, region)
            if any(found.place.clashes(each.place) for each in self.matches[graph]):
                raise Misfit("it would have to run both before and after another op")
            self.matches[graph].append(found)
        except Misfit as why:
            self.leave(region.calls, str(why))

    def found_at(self, graph: Captured, region: Region, sought: Sought) -> Match | None:
        found = self.finders[graph].find(sought, among=region.calls)
        return next((each for each in found if set(each.place.calls) == set(region.calls)), None)

    def known_at(self, graph: Captured, region: Region) -> Match | None:
        found = (self.found_at(graph, region, entry.sought) for entry in self.entries.values())
        return next(filter(None, found), None)

    def new_at(self, graph: Captured, region: Region) -> Match:
        writer = Writer(place_of(graph.trace, region.calls))
        reference, spec, strides = writer.reference(), writer.spec(), writer.strides()
        stem = f"{model_name(graph.step)}_{region.kind}"
        names = (stem + f"_{at}" * (at > 1) for at in itertools.count(1))
        taken = {*self.entries, *self.order.taken}
        name = next(each for each in names if not taken & {each, each + TRAINING}) + TRAINING * ("gradients" in spec)
        size = graph.sizes()[0][0]
        workload = {axis: size(each) for each, axis in writer.axes.items()} | ({"strides": strides} if strides else {})
        try:
            checked = Spec.model_validate(spec | {"workloads": [workload]})
        except ValueError:
            raise Misfit("a spec can't describe its tensors") from None
        exec(reference, scope := {})  # type: ignore[var-annotated]
        sought = Sought(name, checked.signature, scope["run"], checked.points, checked.gradients)
        if not (match := self.found_at(graph, region, sought)):
            raise Misfit("its calls could not be written as a reference that matches them")
        about = f"{region.kind.replace('_', ' ').capitalize()} in {graph.step}."
        self.entries[name] = Entry(sought, {"description": about} | spec, reference)
        return match

    def remove(self, graph: Captured, is_gone: Callable[[Match], bool]) -> list[Match]:
        gone = list(filter(is_gone, self.matches[graph]))
        self.matches[graph] = [match for match in self.matches[graph] if match not in gone]
        return gone

    def split(self, name: str) -> None:
        """Into the chains between its products, which become ops, and the products, which stay with their library."""
        for graph in self.graphs:
            for match in self.remove(graph, lambda match: match.op.name == name):
                for part in components(match.place.calls, lambda *pair: not any(call.is_product for call in pair)):
                    if part[0].name != "linear":
                        words = dict.fromkeys(call.name.strip("_").rpartition("_")[2] for call in part)
                        self.make(graph, Region("_".join(list(words)[:2]), sorted(part, key=lambda call: call.at)))

    def join(self, names: list[str]) -> None:
        firsts = [(graph, match) for graph in self.graphs for match in self.matches[graph] if match.op.name == names[0]]
        joins = [(graph, calls) for graph, first in firsts if (calls := self.chained(graph, first, names[1:]))]
        for graph, calls in joins:
            self.remove(graph, lambda match: match.place.calls[0] in calls)  # noqa: B023
            kind = "_".join(name.removeprefix(f"{model_name(graph.step)}_") for name in names)
            self.make(graph, Region(kind, sorted(calls, key=lambda call: call.at)))
        is_planned = any(match.op.name == names[-1] for matches in self.matches.values() for match in matches)
        if firsts and is_planned and not joins:
            self.problems.append(f"{' and '.join(names)} can't be joined: each must feed the next")

    def chained(self, graph: Captured, first: Match, names: list[str]) -> list[Call] | None:
        """With the nearest place of the next op that it feeds, and so on. One other call may lie between two."""
        calls, taken = list(first.place.calls), self.taken(graph)
        for name in names:
            between = {each for call in calls for each in call.consumers if each not in taken and not obstacle(each)}
            others = (each.place.calls for each in self.matches[graph] if each.op.name == name)
            fed = [each for each in others if each[0] not in calls and feeders(each) & {*calls, *between}]
            if not fed:
                return None
            nearest = min(fed, key=lambda each: each[0].at)
            calls += [*(between & feeders(nearest)), *nearest]
        return calls

    def name_the_rest(self, graph: Captured) -> None:
        done, cutter = self.taken(graph) | self.refused, Cutter(graph.trace)
        for call in (each for each in graph.trace.calls if each not in done and each in cutter.active):
            why = obstacle(call) or ("a library makes it, and nothing beside it fuses" if call.is_product else None)
            if (
                why
                and call.name not in LOOKUPS
                and call.node
                and call.node.op != "output"
                and (call.name or call.results)
            ):
                self.leave([call], why)

    def planned(self, name: str) -> Planned:
        entry, weights = self.entries[name], defaultdict[str, float](float)
        places = [(graph, match) for graph in self.graphs for match in self.matches[graph] if match.op.name == name]
        workloads, spent, reach = dict[str, dict[str, Any]](), 0.0, 0.0
        for graph, match in places:
            for size, count in graph.sizes():
                workload, passes = workload_of(match, size), IN_TRAINING if match.place.trains else 1
                spent += count * (each := passes * costs.under_inductor(match.place, size))
                reach += count * passes * costs.within_reach(match.place, size)
                weights[key := str(workload)] += count * each
                workloads.setdefault(key, workload | {"calls": 0})["calls"] += count
        keys = sorted(weights, key=lambda key: -weights[key])[:MOST_WORKLOADS]
        heaviest = [workloads[key] for key in keys]
        return Planned(
            op=name,
            operations=[call.name for call in places[0][1].place.calls],
            places=len(places),
            microseconds=spent,
            reach=reach,
            workloads=heaviest,
            covered=sum(weights[key] for key in keys) / spent,
            spec=entry.spec and entry.spec | {"workloads": heaviest},
            reference=entry.reference,
        )


def workload_of(match: Match, size: Sizes) -> dict[str, Any]:
    """As a spec lists one."""
    signature, point = match.op.signature, match.pattern.point

    def sized(item: Any) -> Any:
        return [size(plain(each)) for each in item] if isinstance(item, tuple) else size(plain(item))

    workload = {name: sized(point[name]) for name, axis in signature["axes"].items() if isinstance(axis, dict)}
    workload |= {
        name: point[name]
        for name in (*signature["dtypes"], *signature["args"])
        if name in point.keys() - workload.keys()
    }
    return workload | ({"strides": signature["layouts"][number - 1]} if (number := layout(match)) else {})


def main() -> None:
    order, out, *argv = sys.argv[1:]
    given, target = PlanOrder.model_validate_json(Path(order).read_bytes()), Path(out).absolute()
    with (clock := OptimizerClock()).running():
        graphs = capture(argv)
    plan = Planner(graphs, given).plan()
    plan.optimizer = clock.found
    target.write_text(plan.model_dump_json(), "utf-8")
