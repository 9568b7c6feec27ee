"""Jinja, strict about undefined names, for prompts and for generated files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from evaluator import InputError


def render_template(name: str, folders: Sequence[Path] = (Path(__file__).parent / "templates",), **values: Any) -> str:
    """The first folder that has a template supplies it."""
    loader = jinja2.FileSystemLoader(folders, encoding="utf-8-sig")
    environment = jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        autoescape=jinja2.select_autoescape(["html.j2"], default_for_string=False),
    )
    # PTX has `{%0}`, which `include` would take for a tag.
    environment.globals["verbatim"] = lambda file: loader.get_source(environment, file)[0].strip()
    try:
        return environment.get_template(name).render(values)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"{error.filename}:{error.lineno}: {error.message}. Correct the template") from None
    except (jinja2.TemplateError, UnicodeDecodeError) as error:
        raise InputError(f"the template {name} can't be rendered: {error}. Correct it in prompts/") from None
