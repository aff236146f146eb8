"""A model's dense layers: which may be quantized, and the modules that run them on our GEMM."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from turnout._base.pickling import in_saved_models
from turnout._dispatch import autocast, ops
from turnout._dispatch.registry import needs_dispatcher

# Narrower layers are gates and the projections of a recurrent state. They save little memory, and
# an error in them changes every other channel.
_NARROWEST = 64
_ROUTERS = frozenset(("gate", "router"))


def _language_model(model: Any) -> set[nn.Module | None]:
    """Its modules, without those of a tower for images or sound."""
    parts = [model.get_decoder()]
    if model.config.is_encoder_decoder:
        parts.append(model.get_encoder())
    return {model.get_output_embeddings(), *(each for part in parts for each in part.modules())}


def dense_weights(model: Any, expert_paths: list[str]) -> list[str]:
    """The keys of what `quantize_dense` quantizes: attention, shared experts, MLPs and the head.

    Weights that are tied to others are left out: see `tied_head`.
    """
    modules, ties = _language_model(model), model.all_tied_weights_keys
    tied, experts = {*ties, *ties.values()}, tuple(f"{path}." for path in expert_paths)
    wide = [pattern.strip("*.") for pattern in model._keep_in_fp32_modules_strict or ()]
    return [
        f"{path}.weight"
        for path, module in model.named_modules()
        if type(module) is nn.Linear
        and module in modules
        and min(module.weight.shape) >= _NARROWEST
        and f"{path}.weight" not in tied
        and not path.startswith(experts)
        and _ROUTERS.isdisjoint(path.split("."))
        and not any(pattern in path for pattern in wide)
    ]


def tied_head(model: Any) -> str | None:
    """The path of a head whose weight the config ties to the embedding."""
    head, ties = model.get_output_embeddings(), model.all_tied_weights_keys
    for key in (*ties, *ties.values()):
        path = key.removesuffix(".weight")
        if path != key and type(head) is nn.Linear and model.get_submodule(path) is head:
            return str(path)
    return None


def tables_of(model: nn.Module, head: nn.Module) -> dict[str, nn.Embedding] | None:
    """The embeddings that share the head's weight, or None if any other kind of module does."""
    tables = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if module is not head and any(each is head.weight for each in module._parameters.values()):
            if type(module) is not nn.Embedding or module.max_norm is not None:
                return None
            tables[path] = module
    return tables


def _torch_is_slow_in(dtype: torch.dtype) -> bool:
    """Where oneDNN lacks a 16-bit type, torch's GEMM falls back to plain loops."""
    if not torch.backends.mkldnn.is_available():
        return True
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return not getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


_SLOW_TYPES = frozenset(filter(_torch_is_slow_in, (torch.bfloat16, torch.float16)))


def float_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on our GEMM where that is the faster. It reads the weight in place."""
    if (
        x.dtype not in _SLOW_TYPES
        or weight.dtype != x.dtype
        or not (x.is_cpu and weight.is_cpu)
        or autocast.is_on()
        or ((is_tracked := needs_dispatcher(x, weight, bias)) and needs_dispatcher(weight, bias))
    ):
        return nn.functional.linear(x, weight, bias)
    outputs, rows = len(weight), x.reshape(-1, x.shape[-1])
    layout = 0, 0, outputs, 0, 0, 0, 0, 0, 0  # The binding takes the rest from the tensor.
    call = ops.linear_op if is_tracked else ops.linear
    y = call(rows, x.dtype, weight[None], layout, None, None if bias is None else bias[None])
    return y.view(*x.shape[:-1], outputs)


@in_saved_models
class InPlaceLinear(nn.Linear):
    """An nn.Linear in all but its GEMM."""

    def forward(self, input: Tensor) -> Tensor:
        return float_linear(input, self.weight, self.bias)


def speed_up_float_layers(model: nn.Module) -> None:
    for module in model.modules():
        if (
            type(module) is nn.Linear
            and module.weight.is_cpu
            and module.weight.dtype in _SLOW_TYPES
        ):
            module.__class__ = InPlaceLinear
