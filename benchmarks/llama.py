"""A Llama-style model with random weights: a script for `agent profile`, and with --compare its times after a swap."""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable

import torch
import transformers

SHAPES = [(1, 512), (4, 512), (8, 1024)]  # sequences and their length
OPS = ["llama_norm", "llama_gate"]


def build() -> torch.nn.Module:
    """The sizes of Llama 3.2 1B."""
    config = transformers.LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        rms_norm_eps=1e-5,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def milliseconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000


def compare(model: torch.nn.Module, prompts: list[torch.Tensor]) -> None:
    swapped, exact = build(), build().float()
    for op in OPS:
        print(f"{op} is in {len(importlib.import_module(f'kernelyard.{op}').swap(swapped).modules)} modules")
    models = {"eager": model, "swapped": swapped, "torch.compile": torch.compile(build(), dynamic=False)}
    print("tokens", *(f"{name} ms" for name in models), *(f"{name} error" for name in models), sep=" | ")
    for tokens in prompts:
        right = exact(tokens).logits
        errors = [float((each(tokens).logits - right).norm() / right.norm()) for each in models.values()]
        turns = [[milliseconds(lambda: each(tokens)) for each in models.values()] for _ in range(20)]  # noqa: B023
        times = [statistics.median(column) for column in zip(*turns, strict=True)]
        figures = [*(f"{each:.2f}" for each in times), *(f"{each:.4f}" for each in errors)]
        print("x".join(map(str, tokens.shape)), *figures, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compare", action="store_true")
    model, prompts = build(), [torch.randint(128256, shape, device="cuda") for shape in SHAPES]
    with torch.no_grad():
        if parser.parse_args().compare:
            return compare(model, prompts)
        for tokens in prompts:
            model(tokens)


if __name__ == "__main__":
    main()
