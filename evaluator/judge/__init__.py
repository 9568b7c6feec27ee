"""The judge's process: it holds the expected results, and never runs a candidate's code."""
