"""transformers' models with random weights, and a step of each. As a script, for `agent optimize`, it runs one."""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers

SLOTS, DECODED = 1024, 48  # the steps that are timed fill the last slots of the cache
PROMPT, GENERATED = 32, 96
SAMPLED = 97  # one in so many of a gradient's elements

CONFIGS = {
    "llama": partial(  # Llama 3.2 1B
        transformers.LlamaConfig,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        rms_norm_eps=1e-5,
    ),
    "qwen3": partial(  # Qwen3 1.7B
        transformers.Qwen3Config,
        hidden_size=2048,
        intermediate_size=6144,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=151936,
    ),
    "moe": partial(
        transformers.Qwen3MoeConfig,
        hidden_size=1024,
        moe_intermediate_size=512,
        num_experts=32,
        num_experts_per_tok=4,
        norm_topk_prob=True,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=64,
        vocab_size=32000,
    ),
    "vit": partial(transformers.ViTConfig, num_labels=1000),  # ViT-B/16
    "resnet": partial(transformers.ResNetConfig, num_labels=1000),  # ResNet-50
}


@dataclass
class Step:
    """`run` takes `count` steps from the same state each time, and returns their logits."""

    run: Callable[[], torch.Tensor]
    count: int
    results: Callable[[], torch.Tensor] | None = None  # to compare after a run, in place of its logits


def build(name: str, exact: bool) -> Any:
    sees = name in ("vit", "resnet")
    kind = transformers.AutoModelForImageClassification if sees else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = kind.from_config(CONFIGS[name](), dtype=torch.bfloat16).eval()
    return model.float() if exact else model


def compiled(model: Any, settings: dict[str, Any] | None) -> Any:
    return model if settings is None else torch.compile(model, dynamic=False, **settings)


def prefill(model: Any, settings: dict[str, Any] | None, batch: int = 8, length: int = 1024, kept: int = 1) -> Step:
    tokens, forward = torch.randint(model.config.vocab_size, (batch, length), device="cuda"), compiled(model, settings)
    return Step(lambda: [forward(tokens, logits_to_keep=kept, use_cache=False).logits for _ in range(4)][-1], 4)


def classify(model: Any, settings: dict[str, Any] | None, batch: int = 64) -> Step:
    images = torch.randn(batch, 3, 224, 224, device="cuda").bfloat16().to(model.dtype)
    forward = compiled(model, settings)
    return Step(lambda: [forward(images).logits for _ in range(8)][-1], 8)


def decode(model: Any, settings: dict[str, Any] | None, batch: int) -> Step:
    tokens = [torch.randint(model.config.vocab_size, (batch, 1), device="cuda") for _ in range(DECODED)]
    cache, forward = transformers.StaticCache(model.config, max_cache_len=SLOTS), compiled(model, settings)
    model(tokens[0], past_key_values=cache)
    for tensor in (each for layer in cache.layers for each in (layer.keys, layer.values)):
        tensor.copy_(torch.randn(tensor.shape, device="cuda").bfloat16())
    lengths = [layer.cumulative_length for layer in cache.layers]

    def run() -> torch.Tensor:
        torch._foreach_zero_(lengths)
        torch._foreach_add_(lengths, SLOTS - DECODED)
        kept = [forward(each, past_key_values=cache).logits[:1].clone() for each in tokens[:4]]
        for each in tokens[4:]:
            forward(each, past_key_values=cache)
        return torch.cat(kept)

    return Step(run, DECODED)


def train(model: Any, settings: dict[str, Any] | None, batch: int = 4, length: int = 2048) -> Step:
    """Forward and backward. A sample of every gradient is compared. float32 takes a sequence at a time, to fit."""
    tokens = torch.randint(model.train().config.vocab_size, (batch, length), device="cuda")
    parts = tokens.split(1 if model.dtype == torch.float32 else batch)
    loss = compiled(lambda part: model(part, labels=part, use_cache=False).loss, settings)

    @torch.enable_grad()
    def run() -> torch.Tensor:
        model.zero_grad()
        for part in parts:
            (share := loss(part) / len(parts)).backward()
        return share.detach()

    return Step(run, 1, lambda: torch.cat([each.grad.flatten()[::SAMPLED] for each in model.parameters()]))


def first_token_fixed(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Rounding might choose another, and the next logits could then not be compared."""
    return torch.zeros_like(scores) if tokens.shape[1] == PROMPT else scores


def generate(model: Any, settings: dict[str, Any] | None, static: bool) -> Step:
    """With a static cache transformers compiles the step itself. The logits are the second token's, of one step."""
    prompt = torch.randint(model.config.vocab_size, (1, PROMPT), device="cuda")
    how: dict[str, Any] = {"max_new_tokens": GENERATED, "min_new_tokens": GENERATED, "do_sample": False}
    how |= {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    if settings is not None and static:
        how |= {"cache_implementation": "static", "compile_config": transformers.CompileConfig(**settings)}
    elif settings is not None:
        model.forward = torch.compile(model.forward, **settings)
    how["logits_processor"] = transformers.LogitsProcessorList([first_token_fixed])
    return Step(lambda: model.generate(prompt, **how).logits[1], GENERATED)


STEPS: dict[str, tuple[str, Callable[..., Step]]] = {
    "prefill": ("llama", prefill),
    "decode": ("llama", partial(decode, batch=1)),
    "decode16": ("llama", partial(decode, batch=16)),
    "generate": ("llama", partial(generate, static=True)),
    "generate_growing": ("llama", partial(generate, static=False)),
    "train": ("llama", train),
    "train1": ("llama", partial(train, batch=1)),
    "qwen3_prefill": ("qwen3", prefill),
    "qwen3_decode": ("qwen3", partial(decode, batch=1)),
    "vit": ("vit", classify),
    "moe": ("moe", partial(prefill, kept=128)),  # rounding changes a few tokens' experts, so 8 rows' error is chance
    "resnet": ("resnet", classify),
}
STEPS |= {f"{name}_graphs": STEPS[name] for name in ("train1", "vit", "moe", "resnet")}
WITH_CUDA_GRAPHS = ("decode", "decode16", "qwen3_decode", "generate", *(name for name in STEPS if "_graphs" in name))


def make(name: str, settings: dict[str, Any] | None, exact: bool = False, changes: Iterable[Callable] = ()) -> Step:
    """`settings` are torch.compile's; with None the model runs eagerly, and if `exact`, in float32."""
    family, step = STEPS[name]
    model = build(family, exact)
    for change in changes:
        change(model)
    torch.manual_seed(1)
    return step(model, settings)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=STEPS)
    with torch.no_grad():
        make(parser.parse_args().step, None).run()
