"""The command line, the loop, its proposers, the history and promotion."""
