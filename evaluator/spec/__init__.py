"""Ops, cases, candidates and records, as plain data. Nothing here imports torch."""

from evaluator.aliases import forwarding

__getattr__ = forwarding(__name__)
