"""One job, from source to status: build, check, time, probe, sanitize."""

import contextlib
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NoReturn

from evaluator.judge import probes
from evaluator.judge.builds import Builds, Report
from evaluator.judge.checks import Checks
from evaluator.judge.child import Child
from evaluator.judge.contests import time_contests
from evaluator.judge.node import Node
from evaluator.judge.session import Session
from evaluator.judge.survey import survey
from evaluator.shared import fake_gpu, nvidia_tools
from evaluator.shared.faults import Rejected
from evaluator.shared.messages import CANDIDATE, NO_LAUNCH
from evaluator.spec import cases
from evaluator.spec.cases import Case
from evaluator.spec.errors import MachineError
from evaluator.spec.records import BASELINE, Compiled, Evaluation, Job

SANITIZER_SECONDS = 300
MOST_INTERPRETED_BYTES = 2**23  # of the smallest case
DEPENDENT_LAUNCH = re.compile(r"\bdependent\b|pdl|programmatic", re.IGNORECASE)


def planned_cases(gpu: bool, job: Job) -> list[Case]:
    return cases.cases(job.op.spec, job.seed, gpu, thorough=job.probe) if job.check else []


def start_builds(builds: Builds, job: Job) -> list[Future[Report]]:
    """The candidate's first, then its champions'."""
    gpu = builds.machine.gpu is not None
    timed = [Case(contest.point) for contest in job.contests]
    wanted = planned_cases(gpu, job) + timed + list(map(Case, job.survey)) if gpu else cases.compile_cases(job.op.spec)
    started = [builds.start(job.candidate, job, wanted, studied=job.diagnose)]
    for name, champion in job.champions.items() if gpu else ():
        held = [Case(contest.point) for contest in job.contests if contest.champion == name]
        started.append(builds.start(champion, job, held))
    return started


def worst_of_each(compiled: list[Compiled]) -> list[Compiled]:
    """A kernel is compiled for many sizes and dtypes."""
    ordered = sorted(compiled, key=lambda each: (each.spill_bytes, each.registers))
    return list({each.name.partition("<")[0]: each for each in ordered}.values())[:16]


class JobRun:
    """One job on its way through the judge."""

    def __init__(self, node: Node, job: Job) -> None:
        self.node, self.job, self.spec = node, job, job.op.spec
        self.oracle = node.oracle(job.op)
        self.found: dict[str, Any] = {"notes": [], "seconds": {}}
        self.report, self.has_backward = Report(), False
        self.reading: Future[dict[str, list[Compiled]]] | None = None

    def run(self) -> Evaluation:
        try:
            with contextlib.ExitStack() as self.cleanup:
                self.steps()
            outcome = {"status": "passed"}
        except Rejected as failed:
            self.found.pop("timings", None)
            self.found.pop("surveyed", None)
            outcome = {"status": failed.status, "reason": self.without_paths(failed.reason)}
        if outcome["status"] in ("passed", "unchecked") and not self.job.compile_only:
            with self.step("read", "reading the compiled code"):
                self.found["launches"] = (self.reading or self.node.builds.read(self.job, self.report)).result()
        elif self.reading:
            self.reading.cancel()
        self.found["notes"] = list(map(self.without_paths, self.found["notes"]))
        return Evaluation.model_validate(self.found | outcome | {"seed": self.job.seed, "machine": self.node.machine})

    def without_paths(self, text: str) -> str:
        """Records are committed, and say nothing of the machine's folders."""
        text = re.sub(rf"{re.escape(str(self.node.forks.root))}/[^/\s]+(/sources|/out)?/?", "", text)
        return re.sub(r"(?<![\w.)\]/])/(?:[\w.+@-]+/)+", "", text).encode(errors="replace").decode()

    @contextlib.contextmanager
    def step(self, name: str, saying: str) -> Iterator[None]:
        self.node.say(saying)
        start = time.perf_counter()
        try:
            yield
        finally:
            self.found["seconds"][name] = round(self.found["seconds"].get(name, 0) + time.perf_counter() - start, 3)

    def steps(self) -> None:
        job, node = self.job, self.node
        builds = start_builds(node.builds, job)
        if job.compile_only:
            self.compile_only(builds[0])
        sanitizing = self.start_sanitizer() if job.sanitize and node.gpu else None
        if slow := job.probe or job.survey or job.candidate.form.built_on_load or not node.gpu:
            self.await_builds(builds)  # slow builds should not hold the GPU; quick ones overlap the runner's start
        if not node.gpu and not job.candidate.form.interpreted:
            done = f"compiled for {node.machine.arch}" if self.report.compiled else "not compiled"
            cause = (
                f". Its launcher raised: {self.report.cause}" if self.report.raised and not self.report.compiled else ""
            )
            raise Rejected("unchecked", f"{done}; {job.candidate.form.title} needs a GPU to be checked{cause}")
        if not node.gpu and self.spec.input_bytes(cases.least(self.spec)) > MOST_INTERPRETED_BYTES:
            why = "the op's fixed sizes are too large for the interpreter"
            raise Rejected("unchecked", f"compiled for {node.machine.arch}; {why}")
        with self.step("wait", "starting"):
            self.cleanup.enter_context(node.locked())
            session = Session(node, job.timeout, job.memory_gb, spec=self.spec)
            self.cleanup.callback(session.end)
        checks, planned = Checks(session, self.oracle, job.seed), planned_cases(node.gpu, job)
        if not slow:
            with self.step("build", f"compiling for {node.machine.arch}"):
                checks.work_ahead(planned, is_idle=lambda: not builds[0].done())
            self.await_builds(builds)
        with self.step("start", "loading"):
            self.load(session)
        self.found["errors"] = checks.errors
        if job.check:
            with self.step("check", "checking" if node.gpu else "checking in the interpreter"):
                self.check(checks, planned)
                self.look_for_backward(checks)
        if node.gpu and job.contests:
            with self.step("time", "timing"):
                self.time(checks)
        if node.gpu and job.survey:
            with self.step("survey", f"surveying {len(job.survey)} sizes"):
                self.found["surveyed"] = survey(checks, job.survey, self.found["notes"])
        if job.probe:
            with self.step("probe", "probing for limits"):
                findings = probes.probe(checks)
            self.found |= {"limits": findings.limits + self.found.get("limits", []), "unprobed": findings.unprobed}
            self.found["notes"] += findings.notes
        for why, labels in checks.passed_over.items():
            first, *others = dict.fromkeys(labels)
            more = f" and {len(others)} more" if others else ""
            self.found["notes"].append(f"{first}{more} could not be checked: {why}")
        if sanitizing:
            session.vacate()
            with self.step("sanitize", "running memcheck and racecheck"):
                self.sanitize(sanitizing)
        if job.counters and node.gpu and nvidia_tools.find("ncu"):
            session.vacate()
            with self.step("counters", "reading Nsight Compute's counters"):
                self.found["counters"] = self.counters(Case(job.contests[0].point))

    def compile_only(self, build: Future[Report]) -> NoReturn:
        machine = self.node.machine
        with self.step("build", f"compiling for {machine.arch}"):
            self.report = build.result()
        self.found["compiled"] = worst_of_each(self.report.compiled)
        launched = [*self.report.compiled, *(each for found in self.report.launches.values() for each in found)]
        if self.report.errors:
            raise Rejected("compile_error", self.report.errors[0])
        if (shared := max((each.shared_bytes for each in launched), default=0)) > machine.shared_bytes:
            most = f"{machine.arch} gives a block {machine.shared_bytes}"
            raise Rejected("compile_error", f"a kernel needs {shared} bytes of shared memory, and {most}")
        raise Rejected("unchecked", f"compiled for {machine.arch}")

    def await_builds(self, builds: list[Future[Report]]) -> None:
        """With a GPU a build only fills the cache: the runner meets the same faults, and meets them for real."""
        with self.step("build", f"compiling for {self.node.machine.arch}"):
            try:
                self.report = builds[0].result()
            except Rejected as failed:
                if not self.node.gpu or failed.status == "timeout" or self.job.candidate.form.built_on_load:
                    raise
            for champion in builds[1:]:
                champion.exception()
        self.found["compiled"] = worst_of_each(self.report.compiled)
        if self.node.gpu:  # meanwhile, the checks run
            self.reading = self.node.builds.read(self.job, self.report)
        if self.report.errors and not self.node.gpu:
            raise Rejected("compile_error", self.report.errors[0])

    def load(self, session: Session) -> None:
        session.await_start()
        self.found["protections"] = session.child.protections
        champions = self.job.champions | {BASELINE: self.job.op.baseline}
        rivals = [contest.champion for contest in self.job.contests] + ([BASELINE] if self.job.survey else [])
        for name in dict.fromkeys(rivals if self.node.gpu else ()):
            try:
                session.load(name, champions[name])
            except Rejected as failed:
                raise MachineError(f"the champion {name} does not load: {failed.reason}\nSee `agent verify`.") from None
        session.load(CANDIDATE, self.job.candidate)

    def check(self, checks: Checks, planned: list[Case]) -> None:
        try:
            checks.run(planned + self.oracle.own_cases(self.node.gpu))
            if self.job.probe and self.node.gpu:
                checks.shares_state_between_streams()
            for case in self.cases_behind_a_writer(planned):
                checks.reads_before_waiting(case)
        except Rejected as failed:
            raise (failed if self.node.gpu else self.without_gpu(failed, checks.session)) from None
        self.found["dense_results"] = checks.dense_results
        too_large = dict.fromkeys(self.spec.label(case.point) for case in checks.too_large)
        self.found["notes"] += [f"{label} is too large for this card, and was not checked" for label in too_large]
        if not self.node.gpu and not checks.session.launches:
            raise Rejected("rule_broken", "the candidate launches no kernel of its own")
        self.found["weak_spec"] = self.oracle.weakness

    def look_for_backward(self, checks: Checks) -> None:
        if self.job.op.training:
            return
        if self.spec.gradients:
            self.has_backward = checks.has_backward(self.spec)
            self.found["limits"] = [] if self.has_backward else ["no_gradient"]
        elif self.job.candidate.mentions_backward:
            self.found["notes"].append("its backward is unused and was not checked: the spec lists no `gradients`")

    def cases_behind_a_writer(self, planned: list[Case]) -> list[Case]:
        """Every size if the source speaks of dependent launch; otherwise only the workloads, and before a promotion."""
        if not self.node.gpu or fake_gpu.capability(self.node.machine) < 90:
            return []
        workloads = list(map(Case, self.spec.points))
        if any(map(DEPENDENT_LAUNCH.search, self.job.candidate.files.values())):
            return [case for case in planned if not case.tensor] + workloads
        return workloads if self.job.probe else []

    def without_gpu(self, failed: Rejected, session: Session) -> Rejected:
        """What is no fault of the candidate: a slow interpreter, or a launcher that insists on CUDA.

        The latter reached its kernels in the build, and not on the CPU's tensors.
        """
        if failed.status == "timeout" and session.child.last_wait < self.job.timeout / 2:  # calls were returning
            return Rejected(
                "unchecked", f"the interpreter needs over {self.job.timeout:g} s; raise the setting `timeout`"
            )
        raised = failed.status == "crashed" and not session.child.ended and not self.report.raised
        if (
            self.report.compiled
            and not session.launches
            and (raised or (NO_LAUNCH in failed.reason and not self.report.idle))
        ):
            return Rejected("unchecked", f"the candidate needs a GPU to run: {failed.reason}")
        return failed

    def time(self, checks: Checks) -> None:
        too_large = {self.spec.label(case.point) for case in checks.too_large}
        contests = [contest for contest in self.job.contests if self.spec.label(contest.point) not in too_large]
        self.found["timings"] = time_contests(checks, self.job, contests, self.found["notes"])
        self.found["timer"] = checks.session.ask("timer")
        if self.found["timer"] == "events":
            self.found["notes"].append("CUPTI gave no trace: timed by CUDA events, and not checked in the GPU's trace")

    def start_sanitizer(self) -> Child | None:
        if not nvidia_tools.find():
            self.found["sanitizers"] = dict.fromkeys(nvidia_tools.TOOLS, "not installed")
            return None
        job, build = self.job, self.node.builds.of(self.job.candidate)
        child = Child(self.node.forks, "sanitizer", SANITIZER_SECONDS, job.memory_gb)
        self.cleanup.callback(child.end)
        plain = [case for case in cases.cases(self.spec, job.seed, gpu=True) if not case.tensor]
        timed = [Case(point) for point in self.spec.points]
        with self.step("sanitize", "starting compute-sanitizer"):
            child.tell(
                "start",
                order=nvidia_tools.order(
                    job.op, plain + timed, job.seed, build.sources, job.candidate.entry, build.out
                ),
            )
        return child

    def sanitize(self, child: Child) -> None:
        try:
            child.answer()
            self.found["sanitizers"] = child.ask("run")
        except Rejected as failed:
            if failed.status == "rule_broken":
                raise
            self.found["sanitizers"] = dict.fromkeys(nvidia_tools.TOOLS, f"did not finish: {failed.reason}")

    def counters(self, case: Case) -> dict[str, Any]:
        job, build = self.job, self.node.builds.of(self.job.candidate)
        child = Child(self.node.forks, "profiler", SANITIZER_SECONDS, job.memory_gb)
        self.cleanup.callback(child.end)
        try:
            order = nvidia_tools.order(job.op, [case], job.seed, build.sources, job.candidate.entry, build.out)
            found = child.ask("read", order=order)
        except Rejected as failed:
            found = {"problem": failed.reason}
        problem = found["problem"] and self.without_paths(found["problem"])
        return found | {"workload": case.label(self.spec), "problem": problem}
