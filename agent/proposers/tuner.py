"""The built-in tuner: it searches the knobs of the champions, and of other candidates that were right."""

import itertools
import math
import random
from collections.abc import Iterator

from agent.history.record import Iteration, Swept
from agent.judging.knobs import Config, config_of, family, frozen, knobs, spelled
from agent.prompt.context import Context, speaks
from agent.proposers.base import Proposal, from_sources
from evaluator import Candidate, geometric_mean, won

AUTHOR = "tuner"
MOST_CONFIGS = 48


def grid(candidate: Candidate, most: int = MOST_CONFIGS) -> list[Config]:
    """Every configuration, or a sample of them that is the same each time."""
    choices = knobs(candidate)
    if math.prod(map(len, choices.values())) <= most:
        rows = list(itertools.product(*choices.values()))
    else:
        rng = random.Random(family(candidate))
        drawn = (tuple(rng.choice(values) for values in choices.values()) for _ in range(8 * most))
        rows = list(dict.fromkeys(drawn))[:most]
    return [dict(zip(choices, row, strict=True)) for row in rows] if choices else []


def gain(row: Swept) -> tuple[float, float]:
    """What a configuration would gain on the routes that it would take; then how it does overall."""
    on_routes = sum(math.log(row.speedups[workload].ratio) for workload in won(row.speedups))
    return on_routes, geometric_mean(list(row.speedups.values())).ratio if row.speedups else 0


def best(rows: list[Swept]) -> Swept:
    return max(rows, key=gain)


def starting(candidate: Candidate) -> Proposal:
    proposal = from_sources(candidate, "start")
    return proposal.model_copy(update={"idea": f"The op's starting candidate. {proposal.idea}".strip()})


class Tuner:
    """The proposer that needs no model: it sweeps candidates' knobs."""

    def propose(self, context: Context) -> list[Proposal]:
        found = self.sweeps(context) if context.machine.gpu else self.untried(context)
        return list(itertools.islice(found, 1))

    def bases(self, context: Context) -> list[tuple[Iteration, Candidate]]:
        sound = [each for each in reversed(context.iterations) if each.verdict in ("FLAT", "UNTIMED")]
        pairs = [
            (each, context.sources[each.iter]) for each in context.champions + sound if each.iter in context.sources
        ]
        return [(each, source) for each, source in pairs if speaks(source, context.language)]

    def sweeps(self, context: Context) -> Iterator[Proposal]:
        """The best knobs differ between cards and between releases of Triton, so a sweep holds for one of each."""
        here = (context.machine.gpu, context.machine.versions.get("triton"), context.op.hash, context.objective)
        done = {
            each.family: each
            for each in context.iterations
            if each.sweep and each.evaluation and not is_sample(each, context)
            if (each.gpu, each.evaluation.machine.versions.get("triton"), each.spec_hash, each.objective) == here
        }
        for iteration, source in self.bases(context):
            last = done.get(iteration.family)
            if configs := grid(source) if last is None else runners_up(last):
                idea = f"Swept {', '.join(knobs(source))} of {iteration.name}."
                yield Proposal(
                    author=AUTHOR,
                    candidate=source,
                    sweep=configs,
                    idea=idea,
                    parent=iteration.iter,
                    parent_hash=source.hash,
                )

    def untried(self, context: Context) -> Iterator[Proposal]:
        """Without a GPU there is nothing to compare: one configuration at a time, and Triton first."""
        tried = {each.source_hash for each in context.entries}
        starts = [start for start in context.starts if speaks(start, context.language)]
        bases: list[tuple[Iteration | None, Candidate]] = [*self.bases(context), *((None, start) for start in starts)]
        for iteration, source in sorted(bases, key=lambda base: base[1].language != "triton"):
            if source.hash not in tried:
                yield starting(source)
            now = config_of(source)
            for config in sorted(grid(source), key=lambda config: sum(config[name] != now[name] for name in now)):
                if (candidate := frozen(source, config)).hash not in tried:
                    idea = f"Try {spelled(config)} in {iteration.name if iteration else 'the starting candidate'}."
                    yield Proposal(
                        author=AUTHOR, candidate=candidate, idea=idea, parent=iteration.iter if iteration else None
                    )


def is_sample(sweep: Iteration, context: Context) -> bool:
    """A reply's few configurations leave the rest to the tuner."""
    source = context.sources.get(sweep.iter)
    return sweep.author != AUTHOR and source is not None and len(sweep.sweep) < len(grid(source))


def runners_up(sweep: Iteration) -> list[Config]:
    """After a sweep that won: the configurations that were clearly best on other workloads than its choice was."""
    if sweep.verdict != "WIN":
        return []
    chosen = best(sweep.sweep)

    def is_ahead(row: Swept) -> bool:
        return any(row.speedups[name].low > chosen.speedups[name].high for name in won(row.speedups))

    return [row.config for row in sorted(filter(is_ahead, sweep.sweep), key=gain, reverse=True)[:4]]
