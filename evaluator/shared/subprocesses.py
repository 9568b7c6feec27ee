"""Starts a function of ours in a Python of its own."""

import sys
from pathlib import Path


def python_calling(module: str, function: str) -> list[str]:
    """The command for a new Python that calls a function of ours, whatever its folder and whether we are installed."""
    home = str(Path(__file__).parents[2])
    code = f"import sys; sys.path.append({home!r}); from {module} import {function}; {function}()"
    return [sys.executable, "-P", "-c", code]
