"""Humming's indexed GEMMs and activation kernel, between vLLM's routing and combine."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor

from turnout._bench.peers import vllm
from turnout._bench.peers.matrices import BLOCK, Matrices, Operands, RoutedExperts
from turnout._bench.spec import LayerSpec

_WEIGHTS: dict[str, dict[str, object]] = {
    "int4": {"dtype": "uint4"},
    "int8": {"dtype": "uint8"},
    "fp8": {"dtype": "float8e4m3"},
    "fp8_block": {"dtype": "float8e4m3", "group_size": BLOCK, "group_size_n": BLOCK},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "nvfp4": {
        "dtype": "float4e2m1",
        "group_size": 16,
        "scale_dtype": "float8e4m3",
        "scale_2_type": "tensor",
    },
}
_INPUT_TYPES = {"bf16": "bfloat16", "fp16": "float16", "int8": "int8", "fp8": "float8e4m3"}
_SWIGLU = "b * __fdividef(a, 1.f + __expf(-a))"
_CLAMPED_SWIGLU = (
    "(fmaxf(fminf(b, 7.f), -7.f) + 1.f)"
    " * __fdividef(fminf(a, 7.f), 1.f + __expf(-1.702f * fminf(a, 7.f)))"
)


def load() -> str:
    return f"{vllm.load()}, Humming {importlib.import_module('humming').__version__}"


def _tensors(matrices: Matrices) -> dict[str, Tensor]:
    """By the names, and in the types, of a Humming checkpoint."""
    codes, scales = matrices.codes.view(torch.uint8), matrices.scales
    if matrices.format == "int8":
        codes = codes ^ 0x80  # Its integers are unsigned, with their zero in the middle.
    if matrices.format == "mxfp4":
        scales = scales.view(torch.float8_e8m0fnu)
    tensors = {"weight": codes.view(torch.int32), "weight_scale": scales}
    if matrices.zeros is not None:
        points = matrices.zeros.mT  # A word holds those of eight outputs.
        words = (points[..., ::2] | points[..., 1::2] << 4).contiguous().view(torch.int32)
        tensors["zero_point"] = words.mT
    if matrices.global_scales is not None:
        tensors["weight_scale_2"] = matrices.global_scales
    if matrices.bias is not None:
        tensors["bias"] = matrices.bias
    return tensors


class _Gemm:
    def __init__(self, matrices: Matrices, spec: LayerSpec) -> None:
        from humming.config import GemmType
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        group_size = BLOCK if matrices.format == "fp8_block" else 0
        weight_config = dict(_WEIGHTS[matrices.format])
        if matrices.format == "int4":
            weight_config["group_size"] = matrices.group_size
            weight_config["has_zero_point"] = matrices.zeros is not None
        with matrices.codes.device:
            self._layer = HummingLayer(
                shape_n=matrices.codes.shape[1],
                shape_k=matrices.inputs,
                weight_config=weight_config,
                input_config={"dtype": _INPUT_TYPES[spec.compute_name], "group_size": group_size},
                num_experts=len(matrices.codes),
                pad_n_to_multiple=256,
                pad_k_to_multiple=BLOCK,
                has_bias=matrices.bias is not None,
                torch_dtype=spec.dtype,
            )
        self._layer.load_from_tensors(_tensors(matrices))
        self._layer.transform()
        self._tunings = get_heuristics_config(
            self._layer.humming_config, gemm_type=GemmType.INDEXED
        )

    def tuning(self, routes: int) -> dict[str, Any]:
        """Its own choice for this size. Given the whole list, it would compile every entry."""
        return next(dict(entry) for above, most, entry in self._tunings if above < routes <= most)

    def __call__(
        self, x: Tensor, rows: tuple[Tensor, ...], routes: int, activation: dict[str, str]
    ) -> Any:
        from humming.forward import may_process_input

        x, group_scales, token_scales = may_process_input(
            self._layer.humming_config, x, **activation
        )
        return self._layer(
            x,
            input_scale=token_scales if group_scales is None else group_scales,
            sorted_ids=rows[0],
            expert_ids=rows[1],
            num_tokens_padded=rows[2],
            top_k=routes // len(x),
            valid_shape_m=routes,
            compute_config={"gemm_type": "indexed"},
            tuning_config=self.tuning(routes),
        )


def prepare(operands: Operands) -> RoutedExperts:
    spec = operands.spec
    first, second = _Gemm(operands.gate_up, spec), _Gemm(operands.down, spec)
    formula = _CLAMPED_SWIGLU if spec.oai else _SWIGLU
    activation = {"activation_type": "binary_split", "activation_impl": formula}

    def experts(x: Tensor, ids: Tensor, weights: Tensor, config: str | None) -> Tensor:
        routes = ids.numel()
        heights = [gemm.tuning(routes)["block_shape"][0] for gemm in (first, second)]
        rows = {height: vllm.align(ids, height, spec.shape.experts) for height in set(heights)}
        inner = first(x, rows[heights[0]], routes, {})
        outputs = second(inner, rows[heights[1]], routes, activation)
        return vllm.combine(outputs.view(*ids.shape, -1), weights)

    return experts
