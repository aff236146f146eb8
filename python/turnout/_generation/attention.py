"""The attention functions that a loaded model's layers call: transformers', made cheaper."""

from __future__ import annotations

import dis
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from turnout._base.pickling import in_saved_models
from turnout._dispatch import autocast
from turnout._dispatch.registry import needs_dispatcher
from turnout._generation.modules import Mixin, mix_in, stock_class

_HAS_AMX = torch.cpu._is_amx_tile_supported()


def family_function(module: nn.Module, name: str) -> Any:
    """A function of the file that defines the module's `forward`, or None."""
    return inspect.unwrap(stock_class(module).forward).__globals__.get(name)


def attend_once(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scale: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    """One token's attention, [batch, kv heads, group, width], for a query of that shape.

    The heads that share keys stand in the place of query positions, so nothing is repeated. The
    mask is additive, and `sinks` has a logit for each head that no value belongs to.
    """
    if sinks is None and query.is_cpu:
        return nn.functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale)
    # Of SDPA's GPU kernels that take a mask, one reads all keys in a few CTAs, and cuDNN's takes
    # up to 0.5 s to prepare for each new length.
    pair = query.flatten(0, 1), keys.flatten(0, 1).mT
    scores = torch.bmm(*pair) if query.is_cpu else torch.bmm(*pair, out_dtype=torch.float32)
    scores = scores.float().unflatten(0, query.shape[:2])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = scores * scale if mask is None else torch.add(mask, scores, alpha=scale)
    if sinks is None:
        return scores.softmax(-1).to(values.dtype) @ values
    sinks = sinks.view(1, *query.shape[1:3], 1).expand(len(query), -1, -1, -1)
    return torch.cat((scores, sinks), -1).softmax(-1)[..., :-1].to(values.dtype) @ values


def additive(mask: Tensor) -> Tensor:
    """In float32, from a mask of either kind."""
    if mask.dtype != torch.bool:
        return mask.float()
    hidden = torch.full_like(mask, torch.finfo(torch.float32).min, dtype=torch.float32)
    return hidden.masked_fill_(mask, 0)


def _is_slow(query: Tensor) -> bool:
    """Without AMX, torch's CPU attention in 16 bits takes several times as long as in 32."""
    return query.is_cpu and query.itemsize == 2 and not (_HAS_AMX and query.dtype == torch.bfloat16)


def _widened(function: Any, module: nn.Module, *tensors: Any, **options: Any) -> Any:
    def wide(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value

    results = function(module, *map(wide, tensors), **{k: wide(v) for k, v in options.items()})
    return tuple(None if each is None else each.to(tensors[0].dtype) for each in results)


def _sdpa(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    tensors = query, key, value, attention_mask
    if _is_slow(query):
        return _widened(_sdpa, module, *tensors, **options)
    batch, heads, length, width = query.shape
    if (
        length > 1
        or query.dtype == torch.float64
        or autocast.is_on()
        or needs_dispatcher(query, key, value)
        or (attention_mask is not None and attention_mask.shape[1] > 1)
        or options.get("dropout")
        or any(options.get(name) is not None for name in ("position_bias", "softcap"))
    ):
        return sdpa_attention_forward(module, *tensors, **options)
    grouped = query.reshape(batch, key.shape[1], -1, width)
    mask = None if attention_mask is None else additive(attention_mask)
    result = attend_once(grouped, key, value, mask, options.get("scaling"))
    return result.reshape(batch, 1, heads, -1), None


def _eager(module: nn.Module, query: Tensor, *tensors: Any, **options: Any) -> Any:
    function = family_function(module, "eager_attention_forward")
    if _is_slow(query) and "s_aux" in options:
        return _widened(function, module, query, *tensors, **options)
    return function(module, query, *tensors, **options)


_NAMES = {"sdpa": "turnout_sdpa", "eager": "turnout_eager"}
AttentionInterface.register(_NAMES["sdpa"], _sdpa)
AttentionInterface.register(_NAMES["eager"], _eager)


class ConfigView:
    """A config with another attention function."""

    def __init__(self, config: Any, implementation: str) -> None:
        vars(self).update(_config=config, _attn_implementation=implementation)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_config"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._config, name, value)


@in_saved_models
class FastAttention(Mixin):
    """Only the layer sees our function's name. Masks and `generate_batch` go by the model's."""

    @property
    def config(self) -> Any:
        config = self.__dict__["config"]
        if torch.compiler.is_compiling() or config._attn_implementation not in _NAMES:
            return config
        return ConfigView(config, _NAMES[config._attn_implementation])

    @config.setter
    def config(self, value: Any) -> None:
        self.__dict__["config"] = value._config if isinstance(value, ConfigView) else value


@functools.cache
def _only_looks_up(kind: Any) -> bool:
    """Whether the class uses its attention function's name once, to find the function."""
    code = getattr(inspect.unwrap(kind.forward), "__code__", None)
    if code is None or "eager_attention_forward" not in code.co_names:
        return False
    methods = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    steps = (step for method in methods for step in dis.get_instructions(method))
    return sum(step.argval == "_attn_implementation" for step in steps) == 1


def speed_up_attention(module: nn.Module) -> bool:
    if found := "config" in vars(module) and _only_looks_up(stock_class(module)):
        mix_in(module, FastAttention)
    return found
