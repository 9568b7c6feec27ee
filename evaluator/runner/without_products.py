"""Keeps cuBLAS and cuDNN from racecheck, which reports races in their kernels, and crashes if told to pass them by."""

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from evaluator.shared.operations import FAMILIES


class WithoutProducts(TorchDispatchMode):
    """A mode in which PyTorch's products and attention are not run, and give zeros."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def zeros(like: torch.Tensor) -> torch.Tensor:
            return args[0].new_empty_strided(like.shape, like.stride(), dtype=like.dtype).zero_()

        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in FAMILIES["matmul"] or name.startswith("_scaled_dot_product"):
            if "out" in kwargs:
                return kwargs["out"].zero_()
            hollow, named = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            with contextlib.suppress(NotImplementedError):  # it has no rule for its results' shapes
                return tree_map_only(torch.Tensor, zeros, func(*hollow, **named))
        return func(*args, **kwargs)
