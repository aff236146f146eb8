"""Mends what vLLM 0.35.0 gets wrong with its own 8-bit dense layers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.mamba import mamba_mixer2

_input_dtype = mla_attention._get_kv_b_proj_input_dtype
_dequantize = mla_attention.get_and_maybe_dequant_weights
_mamba_loader = mamba_mixer2.mamba_v2_sharded_weight_loader


def _input_dtype_unless_int8(kv_b_proj: Any, use_fp8_prefill: bool) -> Any:
    """MLA casts a cached context to the weight's type, but the INT8 method takes 16 bits."""
    dtype = _input_dtype(kv_b_proj, use_fp8_prefill)
    return kv_b_proj.params_dtype if dtype == torch.int8 else dtype


def _dequantize_with_unit_scale(layer: Any, *args: Any, **kwargs: Any) -> Any:
    """MLA gets the weights for decoding by multiplying an identity matrix, for most methods.

    A static input scale would round or clip the ones. With a scale of 1 they are exact.
    """
    scale = getattr(layer, "input_scale", None)
    if scale is None:
        return _dequantize(layer, *args, **kwargs)
    calibrated = scale.data
    scale.data = torch.ones_like(calibrated)
    try:
        return _dequantize(layer, *args, **kwargs)
    finally:
        scale.data = calibrated


def _mamba_loader_with_scalars(*args: Any, **kwargs: Any) -> Any:
    """With one group, Mamba cuts every tensor of `in_proj` among the ranks, even a lone scale."""
    cut = _mamba_loader(*args, **kwargs)

    def load(param: Tensor, loaded_weight: Tensor) -> None:
        if loaded_weight.numel() == 1:
            param.data.copy_(loaded_weight.reshape(()))
        else:
            cut(param, loaded_weight)

    return load


@contextmanager
def patching_dense_layers() -> Iterator[None]:
    """Around a load, patches three faults that vLLM 0.35.0 has with its own 8-bit dense layers.

    Each would make a model that is served with the plugin wrong, or crash it. None changes a layer
    that works without it. The first patch stays afterwards, because requests need it.
    """
    mla_attention._get_kv_b_proj_input_dtype = _input_dtype_unless_int8
    with (
        patch.object(mla_attention, "get_and_maybe_dequant_weights", _dequantize_with_unit_scale),
        patch.object(mamba_mixer2, "mamba_v2_sharded_weight_loader", _mamba_loader_with_scalars),
    ):
        yield
