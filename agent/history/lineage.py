"""Which change of routes followed which. After a merge, the history has more than one line of them."""

from agent.history.record import Entry, Summary


def preceding(changes: list[Entry], change: Summary) -> str:
    """The record whose routes this change found in force, or "" for none."""
    if change.after is not None:
        return change.after
    earlier = [each.file for each in changes if each.arch == change.arch and each.iter < change.iter]
    return earlier[-1] if earlier else ""  # an older record, which followed the one before it


def heads(entries: list[Entry]) -> list[Entry]:
    """The changes of routes that no other has followed. Each architecture has one, unless histories were merged."""
    changes = [each for each in entries if each.rerouted]
    followed = {preceding(changes, each) for each in changes}
    return [each for each in changes if each.file not in followed]
