"""Turns a folder of sources into its `run` function, the same way for the evaluator and for a promoted kernel."""

import builtins
import contextlib
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from . import launch
from .equip import equipped
from .extension import Extension

COUNTER = itertools.count()


def load(folder: Path, entry: str, build: Path | None = None, constants: Sequence[int] = ()) -> Callable[..., Any]:
    """`entry` is `file:function`. An extension is built in `build`, by default in the user's cache.

    `constants` are the places of the arguments that the file's `prepare`, if it has one, takes.
    """
    file, _, function = entry.partition(":")
    extension = Extension(folder, build)
    inline = any(b"load_inline" in path.read_bytes() for path in folder.glob("[!.]*.py"))
    python = b"".join(path.read_bytes() for path in folder.rglob("[!.]*.py"))
    with extension.serving_inline() if inline else contextlib.nullcontext():
        module = load_python(folder, file, extension) if file.endswith(".py") else extension.load()
    if not callable(getattr(module, function, None)):
        raise ImportError(f"{file} defines no function `{function}`")
    return equipped(module, function, constants, b"make_tensor_descriptor" in python)


def load_python(folder: Path, file: str, extension: Extension) -> ModuleType:
    """Load under a package name of its own, so that two candidates may both have a `utils.py`."""
    package = f"{__name__.replace('.', '_')}_{next(COUNTER)}"
    sys.modules[package] = ModuleType(package)
    sys.modules[package].__path__ = [str(folder)]
    name = file.removesuffix(".py").replace("/", ".")
    if name == "__init__":
        return execute(package, folder / file, builtins.__dict__)

    homes = [f"{package}.{name}".rpartition(".")[0], package]  # a plain import looks beside the entry, then at the top

    def sources(full: str) -> list[Path]:
        path = folder.joinpath(*full.split(".")[1:])
        return [each for each in (path / "__init__.py", path.parent / f"{path.name}.py", path) if each.exists()]

    def own(full: str) -> ModuleType:
        parent, _, last = full.rpartition(".")
        owner = own(parent) if parent else None  # whose __init__.py may import this very module
        if full not in sys.modules:
            files = [path for path in sources(full) if path.suffix == ".py"]
            setattr(owner, last, execute(full, files[0], private) if files else importlib.import_module(full))
        return sys.modules[full]

    def import_(name: str, scope: Any = None, local: Any = None, wanted: Any = (), level: int = 0) -> Any:
        top = name.partition(".")[0]
        home = next((home for home in homes if sources(f"{home}.{top}")), None)
        if level:
            module = own(importlib.util.resolve_name("." * level + name, scope["__package__"]))
        elif home:
            module = own(f"{home}.{name}")
        else:
            supplied = {"launch": launch, "extension": extension}
            return supplied.get(name) or builtins.__import__(name, scope, local, wanted, level)
        for part in wanted or ():
            if not hasattr(module, part) and sources(f"{module.__name__}.{part}"):
                own(f"{module.__name__}.{part}")
        return module if wanted else sys.modules[f"{home}.{top}"]

    if not sources(f"{package}.launch"):
        sys.modules[f"{package}.launch"] = vars(sys.modules[package])["launch"] = launch
    private = builtins.__dict__ | {"__import__": import_}
    return execute(f"{package}.{name}", folder / file, private)


def execute(name: str, path: Path, its_builtins: dict[str, Any]) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__dict__["__builtins__"] = its_builtins
    spec.loader.exec_module(module)
    return module
