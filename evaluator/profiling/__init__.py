"""Profiles a user's script in a process of its own. Only `report` can be imported without torch."""
