"""vLLM's Marlin kernels on 4-bit weights."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from turnout._bench.peers.matrices import Matrices, Operands, RoutedExperts


class _Packed(NamedTuple):
    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    global_scales: Tensor | None = None


def _code_type(matrices: Matrices) -> Any:
    from vllm.scalar_type import scalar_types

    if matrices.format != "int4":
        return scalar_types.float4_e2m1f
    return scalar_types.uint4b8 if matrices.zeros is None else scalar_types.uint4


def _pack_int4(matrices: Matrices) -> _Packed:
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    experts, outputs, groups = matrices.scales.shape
    sizes = matrices.inputs, outputs
    words = matrices.codes.view(torch.int32).mT.contiguous()
    # Scales and zero points are permuted within each row, so all experts can go as one matrix.
    scales, zeros = matrices.scales.mT.reshape(-1, outputs), None
    scales = marlin_utils.marlin_permute_scales(scales, *sizes, matrices.group_size)
    if matrices.zeros is not None:
        rows = matrices.zeros.mT.reshape(-1, outputs)
        zeros = marlin_utils.marlin_zero_points(rows, len(rows), outputs, num_bits=4)
        zeros = zeros.view(experts, groups, -1)
    codes = _custom_ops.gptq_marlin_moe_repack(words, *sizes, num_bits=4)
    return _Packed(codes, scales.view(experts, groups, outputs), zeros)


def _pack(gate_up: Matrices, down: Matrices, dtype: torch.dtype) -> tuple[_Packed, _Packed]:
    from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4

    if gate_up.format == "int4":
        return _pack_int4(gate_up), _pack_int4(down)
    owner = SimpleNamespace(
        params_dtype=dtype,
        num_experts=len(down.codes),
        hidden_size=gate_up.inputs,
        intermediate_size_per_partition=down.inputs,
    )
    if gate_up.format == "mxfp4":
        w1, w2, scales1, scales2, _, _ = marlin_utils_fp4.prepare_moe_mxfp4_layer_for_marlin(
            owner, gate_up.codes, down.codes, gate_up.scales, down.scales, None, None
        )
        return _Packed(w1, scales1), _Packed(w2, scales2)
    tensors = (each for m in (gate_up, down) for each in (m.codes, m.scales, m.global_scales))
    w1, scales1, global1, w2, scales2, global2 = (
        marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(owner, *tensors, is_act_and_mul=True)
    )
    return _Packed(w1, scales1, None, global1), _Packed(w2, scales2, None, global2)


def prepare(operands: Operands) -> RoutedExperts:
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.activation import (
        ApplyMoEActivationConfig,
        MoEActivation,
    )
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    def add_routes(outputs: Tensor, y: Tensor, *_: object) -> Tensor:
        _custom_ops.moe_sum(outputs, y)  # As in a served model; the default is torch.sum.
        return y

    arguments = {
        "quant_type_id": _code_type(operands.gate_up).id,
        "workspace": marlin_utils.marlin_make_workspace_new(operands.router.device, 4),
        "moe_sum": add_routes,
    }
    plain = operands.gate_up, operands.down
    for n, matrices, packed in zip("12", plain, _pack(*plain, operands.spec.dtype), strict=True):
        bias = None if matrices.bias is None else marlin_utils.marlin_permute_bias(matrices.bias)
        arguments |= {
            f"w{n}": packed.codes,
            f"w{n}_scale": packed.scales,
            f"w{n}_zeros": packed.zeros,
            f"global_scale{n}": packed.global_scales,
            f"bias{n}": bias,
        }
    if operands.spec.oai:
        arguments["activation"] = MoEActivation.SWIGLUOAI_UNINTERLEAVE
        arguments["activation_config"] = ApplyMoEActivationConfig(7.0, alpha=1.702, beta=1.0)

    def experts(x: Tensor, ids: Tensor, weights: Tensor, config: str | None) -> Tensor:
        return cast(Tensor, fused_marlin_moe(x, topk_weights=weights, topk_ids=ids, **arguments))

    return experts


def linear(matrices: Matrices) -> Callable[[Tensor], Tensor]:
    """The dense kernel, on one expert in INT4."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    codes, scales, zeros, _ = (part if part is None else part[0] for part in _pack_int4(matrices))
    locks = marlin_utils.marlin_make_workspace_new(matrices.codes.device)
    weight = codes, None, scales, None, zeros, locks, _code_type(matrices)
    sizes = matrices.codes.shape[1], matrices.inputs
    return lambda x: _custom_ops.marlin_gemm(x, None, *weight, len(x), *sizes, use_fp32_reduce=True)
