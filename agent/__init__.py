"""The command line, the loop, its proposers, the history and promotion."""

import evaluator.aliases  # noqa: F401 (modules that have moved import by their old names)
