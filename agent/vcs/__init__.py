"""Git: commits that survive a crash, saved replies, and merges."""
