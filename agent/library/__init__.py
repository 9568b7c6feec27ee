"""What is promoted: kernels/, its routes, and the commands that time, verify and revert it."""
