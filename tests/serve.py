"""A user's script, for `agent optimize` and `agent profile`: serve.py MODEL [HOW]."""

import sys

import tiny_models
import torch

name, how = [*sys.argv[1:], "eager"][:2]
device = "cuda" if torch.cuda.is_available() else "cpu"
model, given = tiny_models.build(name, device=device), tiny_models.inputs(name, device=device)
with torch.set_grad_enabled(how == "train"):
    if how == "train":
        optimizer = torch.optim.AdamW(model.train().parameters())

        @torch.compile
        def step():
            return tiny_models.loss(model, given)

        for _ in range(2):
            step().backward()
            optimizer.step()
            optimizer.zero_grad()
    elif how == "generate":
        model.generate(given[:1], max_new_tokens=4, min_new_tokens=4, cache_implementation="static", pad_token_id=0)
    elif how == "loss":
        model(given, labels=given)
    else:
        model = torch.compile(model, mode="reduce-overhead") if how == "compiled" else model
        model.train(how == "dropout")
        model(given)
