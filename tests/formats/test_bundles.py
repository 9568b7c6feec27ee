"""Exported sources run where Python's own importer loads them as a package."""

import importlib
import uuid

import pytest
from workspaces import ROOT

from agent.formats.export import solution
from agent.history.store import History
from agent.workspace import find_workspace
from evaluator import candidate_from
from evaluator.runtime.load import load

SIBLINGS = {"util.py": "VALUE = 7\n", "deep/__init__.py": "", "deep/inner.py": "from util import VALUE\n"}


@pytest.fixture
def exported(tmp_path, monkeypatch):
    def run_of(candidate):
        package, iteration = f"solution_{uuid.uuid4().hex}", History(find_workspace(ROOT), "rope").get(1)
        for source in solution("op", iteration, candidate)["sources"]:
            (path := tmp_path / package / source["path"]).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source["content"], encoding="utf-8")
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module(f"{package}.{candidate.main.removesuffix('.py').replace('/', '.')}").run

    return run_of


@pytest.mark.parametrize("main", ["kernel.py", "src/kernel.py"])
@pytest.mark.parametrize(
    "body",
    [
        "import util  # beside it\n    return util.VALUE",
        "import math, util as helper\n    return math.floor(helper.VALUE)",
        "from util import (\n        VALUE as seven,\n    )\n    return seven",
        "import deep.inner\n    return deep.inner.VALUE",
        "import deep.inner as inner\n    return inner.VALUE",
        "from deep import inner\n    return inner.VALUE",
        "mark = 'é…'; import util\n    return mark, util.VALUE",
        "return '''\nimport util\n'''",
        "import launch as cuda\n    return cuda.Cuda.__name__",
        "from launch import Cuda\n    return Cuda.__name__",
        "import extension\n    return (extension.load.__self__.folder / 'util.py').read_text()",
    ],
)
def test_every_form_of_import_gives_what_it_gives_when_judged(tmp_path, exported, main, body):
    candidate = candidate_from(SIBLINGS | {main: f"def run():\n    {body}\n"})
    candidate.write(tmp_path / "judged")
    assert exported(candidate)() == load(tmp_path / "judged", candidate.entry)()


def test_a_module_beside_the_entry_hides_one_at_the_top_and_a_helper_of_its_name(exported):
    files = {"src/util.py": "VALUE = 8\n", "launch.py": "OWN = 1\n"}
    files["src/kernel.py"] = "import launch\nimport util\ndef run():\n    return util.VALUE, launch.OWN\n"
    assert exported(candidate_from(SIBLINGS | files))() == (8, 1)


def test_a_source_that_does_not_parse_is_exported_as_it_is(exported):
    with pytest.raises(SyntaxError, match="never closed"):
        exported(candidate_from({"kernel.py": "import launch\ndef run():\n    (\n"}))


@pytest.mark.parametrize(
    "line", ["import extension  # nvcc", "from extension import load", "if 1:\n    import extension"]
)
def test_an_extension_is_known_however_it_is_imported(line):
    assert candidate_from({"kernel.py": f"{line}\ndef run(): ...\n"}).language == "extension"
