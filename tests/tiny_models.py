"""transformers' own models at small sizes, with random weights, and their inputs."""

import torch
import transformers

VOCABULARY = 512
DECODER = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**DECODER),
    "qwen2": lambda: transformers.Qwen2Config(**DECODER),
    "qwen3": lambda: transformers.Qwen3Config(**DECODER),
    "gemma": lambda: transformers.GemmaConfig(**DECODER),
    "moe": lambda: transformers.Qwen3MoeConfig(
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128, norm_topk_prob=True, **DECODER
    ),
    "gpt2": lambda: transformers.GPT2Config(
        n_embd=256, n_layer=2, n_head=4, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0
    ),
    "vit": lambda: transformers.ViTConfig(
        hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4, image_size=64, num_labels=64
    ),
}


def build(name, dtype=torch.bfloat16, device="cpu"):
    kind = transformers.AutoModelForImageClassification if name == "vit" else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = kind.from_config(CONFIGS[name](), dtype=dtype).eval()
    for label, weight in model.named_parameters():  # gains of one and biases of zero would hide a mix-up
        if weight.dim() == 1:
            weight.data.normal_(mean="norm" in label and "weight" in label, std=0.2)
    return model.to(device)


def inputs(name, batch=3, length=20, device="cpu"):
    generator = torch.Generator().manual_seed(batch * length)
    if name == "vit":
        return torch.randn(batch, 3, 64, 64, generator=generator).to(device, torch.bfloat16)
    return torch.randint(1, VOCABULARY, (batch, length), generator=generator).to(device)


def loss(model, given):
    """Without the logits, which a step that returned them would have to hold."""
    if given.is_floating_point():
        return model(given, labels=torch.arange(len(given), device=given.device)).loss
    return model(given, labels=given, use_cache=False).loss


def filled_cache(model, tokens, slots=48):
    cache = transformers.StaticCache(model.config, max_cache_len=slots)
    model(tokens, past_key_values=cache)
    return cache
