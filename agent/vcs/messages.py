"""Keeps what a model or a user wrote from acting on a git host, which reads commands in commit messages."""

import re

CLOSING = r"\b(?:clos(?:e[sd]?|ing)|fix(?:e[sd]|ing)?|resolv(?:e[sd]?|ing)|implement(?:s|ed|ing)?)\b"
DISARMED = [
    (r"([#!@](?=\w)|\bG[HL]-(?=\d))", r"\1 "),  # references, mentions, and Jira's commands
    (rf"({CLOSING})(?=:?\s+(?:issues?\s+)?\S*(?:://|[a-z]-\d))", r'"\1"'),  # before a URL, or a tracker's key
    (r"\[([^\[\]]*(?:skip|\bci\b)[^\[\]]*)\]", r"(\1)"),
    (r"\*\*\*(NO_CI)\*\*\*", r"(\1)"),
    (r"\b((?:skip|request)-checks|[a-z-]+-by|release-as):", r"\1 -"),  # trailers
]


def inert(message: str) -> str:
    """It reads the same to a person. The record and LOG.md have the exact words."""
    for pattern, replacement in DISARMED:
        message = re.sub(pattern, replacement, message, flags=re.IGNORECASE)
    return message
