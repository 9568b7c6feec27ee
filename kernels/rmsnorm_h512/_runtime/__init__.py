"""What a kernel needs at run time. Promotion copies this folder beside the kernels, so it imports nothing of the tool."""
