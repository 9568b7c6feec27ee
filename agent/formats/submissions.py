"""Whatever is handed to `eval` or `submit`, as a proposal."""

from pathlib import Path

from agent.formats import kernelbench, solutions
from agent.formats.results import results_of
from agent.history.logbook import printable
from agent.proposers.base import Proposal, from_reply, from_sources
from agent.proposers.reply import MAX_REPLY_BYTES
from evaluator import SOURCE_SUFFIXES, InputError, JudgeClient, Op, read_candidate, read_text


def read_proposal(path: Path, author: str, op: Op, executor: JudgeClient) -> Proposal:
    if not path.exists():
        raise InputError(f"{path} does not exist; give a source file, a folder of them, or a saved reply")
    if path.is_dir() or path.suffix.lower() in SOURCE_SUFFIXES:
        candidate = read_candidate(path)
        source = candidate.files[candidate.main]
        if path.is_file() and kernelbench.IS_MODEL_NEW.search(source):
            return Proposal(author=author, candidate=kernelbench.from_model_new(source, op), idea="A ModelNew.")
        return from_sources(candidate, author)
    text = read_text(path, MAX_REPLY_BYTES, "a reply")
    if not text.lstrip().startswith("{") or path.suffix.lower() != ".json":
        return from_reply(text, author)
    solution = solutions.read_solution(path)
    try:
        candidate = solutions.from_solution(solution, op, lambda: results_of(op, executor))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    credit = f"The solution {solution.name}" + (f" by {solution.author}" if solution.author else "")
    return Proposal(author=author, candidate=candidate, idea=printable(f"{credit}. {solution.description}".strip()))
