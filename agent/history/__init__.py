"""The records of iterations, their index, and LOG.md."""

from evaluator.aliases import forwarding

__getattr__ = forwarding(__name__)
