"""Where jobs run: on this machine, on a pool of cards, or on Ray. Nothing here imports torch."""
