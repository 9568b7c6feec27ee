import math
import re
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.proposers.reply import MAX_REPLY_BYTES, Reply, ReplyError, parse_reply

TRITON = "import triton\n\n\n@triton.jit\ndef add(x):\n    pass\n\n\ndef run(x):\n    return x\n"
DRAFT = "def run(x):\n    return None\n"
USAGE = "from kernel import run\n\nprint(run(1))\n"
LAUNCHER = 'import torch\n\n\ndef run(x):\n    return launch("kernel.cu", x)\n'
CUDA = 'extern "C" __global__ void add(float* x) {\n    x[0] += 1;\n}\n'
HEADER = "#pragma once\nvoid launch(float* x);\n"
MAIN = '#include "kernel.h"\nPYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }\n'
FORMS = [
    {"kernel.py": TRITON},
    {"kernel.cu": CUDA, "kernel.py": LAUNCHER},
    {"kernel.h": HEADER, "kernel.cu": CUDA, "main.cpp": MAIN},
]
NAMINGS = [
    "### {name}\n```\n{code}```\n",
    "**{name}**\n\n```\n{code}```\n",
    "File: {name}\n~~~\n{code}~~~\n",
    "1. `{name}` (whole):\n````\n{code}````\n",
    "### src/{name}\n```\n{code}```\n",
    "```{name}\n{code}```\n",
    "```text:{name}\n{code}```\n",
    '```text title="{name}"\n{code}```\n',
]

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def fenced(code, tag="python"):
    return f"```{tag}\n{code}```\n"


KERNEL = fenced(TRITON)


def test_the_form_that_the_prompt_asks_for():
    text = f"Idea: Load vectors,\nnot scalars.\nPredicted gain: 1.3x\n\n### kernel.py\n{KERNEL}"
    assert parse_reply(text) == Reply("Load vectors, not scalars.", 1.3, {"kernel.py": TRITON})


@pytest.mark.parametrize(
    "text",
    [
        fenced(TRITON, "py"),
        fenced(TRITON, ""),
        KERNEL.replace("```", "~~~"),
        KERNEL.replace("```", "`````").rstrip(),
        "\ufeff" + KERNEL.replace("\n", "\r\n"),
        "1. The kernel:\n" + textwrap.indent(KERNEL, "    "),
        "- " + textwrap.indent(KERNEL, "  ").lstrip(),
        f"  {KERNEL}",
        f"### rope.py\n{KERNEL}",
        f"It replaces `kernel.cu`:\n{KERNEL}",
        f"```inline``` is no fence\n{KERNEL}",
        f"\\[\ny = x\n\\]\n{KERNEL}",
        fenced(DRAFT) + KERNEL,
        KERNEL + fenced(USAGE),
        f"{KERNEL}### kernel.py\n{fenced(USAGE)}",
        f"{KERNEL}### reference.py\n{fenced(DRAFT)}",
        KERNEL + fenced("run = load()\n"),
        KERNEL + fenced("class Model:\n    def run(self): ...\n"),
        KERNEL + fenced(f'"""\n{DRAFT}"""\n'),
        KERNEL + fenced("It's faster, as run shows.\n", "") + fenced(DRAFT, "text"),
        KERNEL + fenced(CUDA, "cuda"),
        f"<think>{fenced(DRAFT)}</think>{KERNEL}",
        f"<think>\n```python\nleft open\n</think>\n{KERNEL}",
        f"```python\nleft open</think>\n{KERNEL}",
        f"{KERNEL}<think>\n{fenced(DRAFT)}</think>",
        f"I use no `<think>` tag.\n{KERNEL}",
    ],
)
def test_the_kernel_is_found(text):
    assert parse_reply(text).files == {"kernel.py": TRITON}


@pytest.mark.parametrize(
    "code",
    [
        "def run(x:\n    return\n",
        "@triton.jit\ndef add(x):\n    pass\n def run(x):\n    pass\n",
        "#!/usr/bin/env python\n" + TRITON,
        "# \\sum\n" + TRITON,
        "run = make()\n",
        'def run(x):\n    """\n    ```\n    """\n    return "</think>"  \n\n',
    ],
)
def test_code_is_returned_verbatim_even_when_broken(code):
    assert parse_reply(fenced(code) + fenced(USAGE)).files == {"kernel.py": code}


@pytest.mark.parametrize("files", FORMS)
@pytest.mark.parametrize("tagged", [True, False])
def test_unnamed_blocks_are_named_by_their_content(files, tagged):
    tags = {name: "python" if name.endswith(".py") else "cpp" for name in files} if tagged else {}
    text = "".join(fenced(code, tags.get(name, "")) for name, code in files.items())
    assert parse_reply(text + fenced(USAGE) + fenced("x[0] = load(x);\n", "cpp")).files == files


@pytest.mark.parametrize("comment", ["// add.cu", "/* File: add.cu */", "// --- add.cu ---", "// add.cu: the kernel"])
def test_a_first_line_comment_names_a_file(comment):
    code = f"{comment}\n{CUDA}"
    assert parse_reply(fenced(code, "") + fenced(LAUNCHER)).files == {"add.cu": code, "kernel.py": LAUNCHER}


def test_only_modules_that_the_kernel_imports_are_kept():
    kernel = "from sizes import BLOCK\n" + TRITON
    text = f"### sizes.py\n```\nBLOCK = 1\n```\n{fenced(kernel)}### test.py\n{fenced(USAGE)}"
    assert parse_reply(text).files == {"sizes.py": "BLOCK = 1\n", "kernel.py": kernel}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no code"),
        (f"<think>{KERNEL}</think>I give up.", "no code"),
        (f"<think>\n{KERNEL}", "cut off inside <think>"),
        (f"{KERNEL}```python\n{DRAFT}", "cut off inside a code block"),
        (fenced(USAGE), "defines `run`"),
        (fenced(TRITON.replace("run", "forward")), "defines `run`"),
        (fenced(CUDA, "cuda"), "no launcher"),
        (fenced(MAIN, "cpp"), "extension is incomplete"),
        pytest.param(KERNEL + "\u00e9" * (MAX_REPLY_BYTES // 2), "over 1,000,000 bytes", id="too long"),
    ],
)
def test_an_unusable_reply_says_why(text, message):
    with pytest.raises(ReplyError, match=message):
        parse_reply(text)


@pytest.mark.parametrize("naming", [*NAMINGS[:4], *NAMINGS[5:], "```python\n# {name}\n{code}```\n"])
@pytest.mark.parametrize(
    "name", ["../../x", "a/../../x.py", "/tmp/x.py", "~/x.py", "C:\\x.py", "C:/x.py", "..\\x", "a\\x.py", "\\x.py"]
)
def test_a_path_that_leaves_the_candidate_is_refused(naming, name):
    with pytest.raises(ReplyError, match="plain name"):
        parse_reply(naming.format(name=name, code=TRITON))


@pytest.mark.parametrize(
    ("prose", "idea"),
    [
        ("Sure.\n\n**Idea:** Fuse it.\n\nMore.", "Fuse it."),
        ("**Idea**: Fuse it.\n**kernel.py**", "Fuse it."),
        ("## Idea\n\nFuse\nit.\n## Predicted gain\n2x", "Fuse it."),
        ("Idea: Fuse it. **Predicted gain:** 2x", "Fuse it."),
        ("Idea: kernel.py: fuse the loops.", "kernel.py: fuse the loops."),
        ("Idea: no</think>Idea: Fuse it.", "Fuse it."),
        ("# Answer\nIdeally one pass. It saves 1.5 reads! Third.", "Ideally one pass. It saves 1.5 reads!"),
        ("Predicted gain: 2x\nFile: kernel.py", ""),
    ],
)
def test_the_idea(prose, idea):
    assert parse_reply(f"{prose}\n{KERNEL}").idea == idea


@pytest.mark.parametrize(
    ("value", "gain"),
    [
        ("1.3\u00d7", 1.3),
        ("**1.3x** over iter-4", 1.3),
        ("30%", 1.3),
        ("-10%", 0.9),
        ("~1.2-1.4x", 1.3),
        ("1.2x to 1.4x", 1.3),
        ("20\u201340% faster", 1.3),
        ("90% of roofline, so 1.3x", 1.3),
        ("1.3", 1.3),
        ("\n\n1.3x", 1.3),
        *[(value, None) for value in ("", "none over iter-4", "nan", "infx", "1e999x", "9" * 400 + "x", "0x")],
    ],
)
@pytest.mark.parametrize("label", ["Predicted gain:", "**Predicted Gain:**", "### Predicted gain:"])
def test_the_predicted_gain(label, value, gain):
    assert parse_reply(f"{label} {value}\n{KERNEL}").predicted_gain == gain


@pytest.mark.parametrize("unit", ["`", " ", "\n", "#", "1.", "a ", "```\n```\n", "<think></think>", '"""', "idea:"])
def test_the_longest_repetitive_reply_is_read(unit):
    """Anything quadratic would never finish on these."""
    filler = unit * ((MAX_REPLY_BYTES // 2 - 200) // len(unit))
    text = f"{KERNEL}~~~python\n{filler}\n~~~\n{filler} `"
    assert parse_reply(text).files == {"kernel.py": TRITON}


FRAGMENTS = [
    *(
        "```",
        "```python",
        "~~~",
        "\n",
        "\n",
        "\r\n",
        " ",
        "<think>",
        "</think>",
        "Idea:",
        "Predicted gain:",
        "1e9",
        "x",
    ),
    *("%", "-", "### ", "kernel.py", "kernel.cu", "../", "/", "\\", "C:", "\0", "\ud800", "def run(", "@triton.jit"),
    *(KERNEL, fenced(CUDA, ""), fenced(MAIN, "cpp")),
]


def assert_safe_or_refused(text):
    try:
        reply = parse_reply(text)
    except ReplyError as error:
        assert str(error)
        return
    assert reply.predicted_gain is None or 0 < reply.predicted_gain < math.inf
    assert reply.files.keys() & {"kernel.py", "main.cpp"}
    for name, code in reply.files.items():
        assert re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]*", name)
        assert code.encode().endswith(b"\n")


@seeded
@given(st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=5), max_size=30))
def test_any_text_is_read_or_refused(fragments):
    assert_safe_or_refused("".join(fragments))


@seeded
@given(st.sampled_from(NAMINGS), st.text("a./\\:~ -\0\u00e9", max_size=8))
def test_no_name_comes_out_unsafe(naming, stem):
    assert_safe_or_refused(naming.format(name=f"{stem}.cu", code=CUDA) + fenced(LAUNCHER))


@seeded
@given(
    idea=st.lists(st.text("abcXYZ,", min_size=1), min_size=1).map(" ".join),
    gain=st.integers(1, 9999).map(lambda hundredths: hundredths / 100),
    form=st.sampled_from(FORMS),
    remark=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\n<")),
    naming=st.sampled_from(NAMINGS),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_a_written_reply_is_read_back(idea, gain, form, remark, naming, line_end):
    files = {name: f"{code}# {remark}\n" for name, code in form.items()}
    blocks = "".join(naming.format(name=name, code=code) for name, code in files.items())
    text = f"Idea: {idea}\nPredicted gain: {gain}x\n{blocks}".replace("\n", line_end)
    assert parse_reply(text) == Reply(idea, gain, files)
