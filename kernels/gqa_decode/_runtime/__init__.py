"""What a kernel needs at run time. Promotion copies this folder, so it imports nothing of the tool."""
