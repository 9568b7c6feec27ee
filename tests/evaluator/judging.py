"""Jobs for the small ops and honest kernels in samples/. A wrong kernel is an honest one with an edit."""

from pathlib import Path

from evaluator import Job, candidate_from, read_candidate, read_op

SAMPLES = Path(__file__).parent / "samples"


def replaced(text, edits):
    for old, new in edits.items():
        assert old in text, f"nothing to edit: {old}"
        text = text.replace(old, new)
    return text


def job(kernel, edits=None, spec=None, **settings):
    """`kernel` is `op/file`. `edits` and `spec` map old text to new, in the kernel and in the op's spec."""
    op, candidate = read_op((SAMPLES / kernel).parent), read_candidate(SAMPLES / kernel)
    op = op.model_copy(update={"spec_text": replaced(op.spec_text, spec or {})})
    main = replaced(candidate.files[candidate.main], edits or {})
    return Job(op=op, candidate=candidate_from(candidate.files | {candidate.main: main}), seed=1, **settings)


def relu_job(files, **settings):
    """For a candidate that has nothing in common with the samples."""
    candidate = candidate_from({"kernel.py": files} if isinstance(files, str) else files)
    return Job(op=read_op(SAMPLES / "relu"), candidate=candidate, seed=1, **settings)


def example_job(name, op, edits=None, **settings):
    """One of the examples that prompts show, with edits to any of its files."""
    candidate, edits = read_candidate(SAMPLES.parents[2] / "prompts/examples" / name), edits or {}
    assert all(any(old in text for text in candidate.files.values()) for old in edits)
    files = {
        file: replaced(text, {old: new for old, new in edits.items() if old in text})
        for file, text in candidate.files.items()
    }
    return Job(op=read_op(SAMPLES / op), candidate=candidate_from(files), seed=1, **settings)
