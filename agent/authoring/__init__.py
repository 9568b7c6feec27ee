"""Makes workspaces, and ops of functions and profiles."""
