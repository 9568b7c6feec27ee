"""The forms that a kernel can be written in. A new one is a file here, a line below, and a template in prompts/."""

from collections.abc import Mapping

from evaluator.languages.base import Language
from evaluator.languages.extension import Extension
from evaluator.languages.gluon import Gluon
from evaluator.languages.nvrtc import Nvrtc
from evaluator.languages.triton import Triton

# Prompts offer them in this order. A candidate is in the last that recognises it.
ALL: list[Language] = [Triton(), Gluon(), Nvrtc(), Extension()]

LANGUAGES = {language.name: language for language in ALL}
OFFERED = {language.name: language for language in ALL if language.asked_as == language.name}  # by `--lang`


def language_of(files: Mapping[str, str], main: str) -> Language:
    return next(language for language in reversed(ALL) if language.recognises(files, main))
