"""Trains a small Llama eagerly, under torch.compile and under the backend, from the same weights on the same batches.

The text is Python's language reference, which comes with Python.
"""

import argparse
import copy
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch._inductor.config
import transformers
from kernelyard.backend import explain
from matplotlib.figure import Figure

PLAIN = "torch.compile"
BACKENDS = {PLAIN: "inductor", "eager": None, "kernelyard": "kernelyard"}
MODEL = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
VOCABULARY = 32000


def words() -> torch.Tensor:
    numbers: dict[str, int] = {}
    found = re.findall(r"\w+|[^\w\s]", " ".join(topics.values()))
    return torch.tensor([numbers.setdefault(each, len(numbers)) for each in found])


def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, labels=tokens, use_cache=False).loss


def losses(model: Any, batches: torch.Tensor, backend: str | None) -> torch.Tensor:
    step, found = torch.compile(loss_of, backend=backend) if backend else loss_of, []
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4)
    warming = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=20)
    for tokens in batches:
        (loss := step(model, tokens)).backward()
        found.append(loss.item())
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        warming.step()
    return torch.tensor(found)


def plot(curves: dict[str, torch.Tensor], out: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, curve in curves.items():
        (line,) = left.plot(curve, label=name, linewidth=1)
        if name != PLAIN:
            right.plot(curve - curves[PLAIN], color=line.get_color(), linewidth=1)
    left.set(xlabel="step", ylabel="loss")
    right.set(xlabel="step", ylabel=f"loss, less {PLAIN}'s")
    left.legend()
    figure.savefig(out, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the plot's file")
    for name, default in {"steps": 200, "layers": 4, "batch": 4, "length": 2048}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    torch._inductor.config.triton.cudagraphs = True
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=given.layers, vocab_size=VOCABULARY, **MODEL)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device).train()
    windows = words().unfold(0, given.length, 1)
    batches = windows[torch.randint(len(windows), (given.steps, given.batch))].to(device)
    print(explain(loss_of, model, batches[0]))
    curves = {name: losses(copy.deepcopy(model), batches, backend) for name, backend in BACKENDS.items()}
    for name, curve in curves.items():
        distance = (curve - curves[PLAIN]).abs().mean()
        print(f"{name}: last loss {curve[-1]:.4f}; mean distance from {PLAIN}'s {distance:.5f}")
    plot(curves, given.out)


if __name__ == "__main__":
    main()
