"""The search. Start at `Campaign.step` in campaign.py: ask, judge, record, promote."""

from evaluator.aliases import forwarding

__getattr__ = forwarding(__name__)
