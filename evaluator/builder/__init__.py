"""A builder's process: it compiles a candidate, and needs no GPU."""
