"""Builds, checks and times candidates. Importing this package does not import torch."""

from evaluator.errors import InputError, MachineError

__all__ = ["InputError", "MachineError"]
