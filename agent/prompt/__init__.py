"""What a proposer is told: its context, what to ask for, memory, diagnosis and rendering."""

from evaluator.aliases import forwarding

__getattr__ = forwarding(__name__)
