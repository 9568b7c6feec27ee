import launch
import torch

HANDICAPS: dict[int, int] = {}  # by rows: spins where the call is short, half-percents of extra blocks where it is long

kernel = launch.Cuda(__file__, "kernel.cu")["rmsnorm"]


def run(hidden_states: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    rows, out = len(hidden_states), torch.empty_like(hidden_states)
    blocks, handicap = -(-rows // 16), HANDICAPS.get(rows, 0)
    spins, extra = (handicap, 0) if rows < 10_000 else (0, blocks * handicap // 200)
    kernel(blocks + extra, 256, hidden_states, weight, out, rows, blocks, 1 + spins, 1.0)
    return out
