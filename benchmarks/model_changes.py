"""What a user can do to transformers' Llama to train it faster. whole_models.py makes rivals of these."""

from functools import partial
from typing import Any

import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward


def liger(model: Any) -> None:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(model=model)


def wide(model: Any) -> None:
    """After `liger`: chunks of logits that may take 32 times the memory of the head's input."""
    model.forward = partial(model.forward, chunk_mem_const=32)


def causal(model: Any) -> None:
    """transformers builds no mask for an attention that it does not know, and this one then passes `is_causal`."""
    transformers.AttentionInterface.register("causal", sdpa_attention_forward)
    model.set_attn_implementation("causal")
