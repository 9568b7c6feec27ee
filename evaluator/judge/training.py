"""Jobs and races for ops that have gradients."""

from evaluator.judge.evaluation import JobRun
from evaluator.judge.node import Node
from evaluator.shared.training import TrainingOp
from evaluator.spec.records import COPY, Evaluation, Job, Race


def judged_job(node: Node, job: Job) -> Job:
    if not isinstance(op := node.judged(job.op), TrainingOp):
        return job
    champions = {name: op.harnessed(each) for name, each in job.champions.items()}
    return job.model_copy(update={"op": op, "candidate": op.harnessed(job.candidate), "champions": champions})


def judged_race(node: Node, race: Race) -> Race:
    if not isinstance(op := node.judged(race.op), TrainingOp):
        return race
    entrants = {name: each if name == COPY else op.harnessed(each) for name, each in race.entrants.items()}
    return race.model_copy(update={"op": op, "entrants": entrants})


def evaluate(node: Node, job: Job) -> Evaluation:
    """A candidate for inference that brings a backward is refused if that is wrong. It is timed as a training op's."""
    run = JobRun(node, judged_job(node, job))
    found = run.run()
    if found.status != "passed" or not run.has_backward:
        return found
    only_checks = {"contests": [], "champions": {}, "survey": [], "counters": False, "diagnose": False}
    backward = JobRun(node, judged_job(node, job.model_copy(update=only_checks | {"op": job.op.for_training}))).run()
    if backward.status != "passed":
        return backward
    ours, theirs = found.errors, backward.errors
    worst = {"element": max(ours.element, theirs.element), "rms": max(ours.rms, theirs.rms)}
    found.errors = ours.model_copy(update=worst | {"cases": ours.cases + theirs.cases})
    found.limits = list(dict.fromkeys(found.limits + backward.limits))
    found.notes += [note for note in backward.notes if note not in found.notes]
    found.notes.append(f"its gradients are right on {theirs.cases} cases; `--op {job.op.for_training.name}` times them")
    found.has_backward = True
    found.seconds["backward"] = round(sum(backward.seconds.values()), 3)
    return found
