"""Humming's indexed GEMMs and activation kernel, between vLLM's routing and combine."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor

from turnout._bench.peers import vllm
from turnout._bench.peers.matrices import BLOCK, Layer, Matrices

_WEIGHTS: dict[str, dict[str, object]] = {
    "int4": {"dtype": "uint4", "group_size": BLOCK},
    "int8": {"dtype": "uint8"},
    "fp8": {"dtype": "float8e4m3"},
    "fp8_block": {"dtype": "float8e4m3", "group_size": BLOCK, "group_size_n": BLOCK},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
_INPUT_TYPES = {"bf16": "bfloat16", "int8": "int8", "fp8": "float8e4m3"}
_SWIGLU = {
    "activation_type": "binary_split",
    "activation_impl": "b * __fdividef(a, 1.f + __expf(-a))",
}


def load() -> str:
    return f"{vllm.load()}, Humming {importlib.import_module('humming').__version__}"


class _Gemm:
    def __init__(self, matrices: Matrices, compute: str) -> None:
        from humming.config import GemmType
        from humming.layer import HummingLayer
        from humming.tune import get_heuristics_config

        group_size = BLOCK if matrices.format == "fp8_block" else 0
        with matrices.codes.device:
            self._layer = HummingLayer(
                shape_n=matrices.codes.shape[1],
                shape_k=matrices.inputs,
                weight_config=dict(_WEIGHTS[matrices.format]),
                input_config={"dtype": _INPUT_TYPES[compute], "group_size": group_size},
                num_experts=len(matrices.codes),
                pad_n_to_multiple=256,
                torch_dtype=torch.bfloat16,
            )
        codes, scales = matrices.codes.view(torch.uint8), matrices.scales
        if matrices.format == "int8":
            codes = codes ^ 0x80  # Its integers are unsigned, with their zero in the middle.
        if matrices.format == "mxfp4":
            scales = scales.view(torch.float8_e8m0fnu)
        self._layer.load_from_tensors({"weight": codes.view(torch.int32), "weight_scale": scales})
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


def prepare(gate_up: Matrices, down: Matrices, compute: str) -> Layer:
    first, second = _Gemm(gate_up, compute), _Gemm(down, compute)

    def layer(x: Tensor, logits: Tensor, top_k: int) -> Tensor:
        ids, weights = vllm.route(x, logits, top_k)
        routes = ids.numel()
        heights = [gemm.tuning(routes)["block_shape"][0] for gemm in (first, second)]
        rows = {height: vllm.align(ids, height, logits.shape[1]) for height in set(heights)}
        inner = first(x, rows[heights[0]], routes, {})
        outputs = second(inner, rows[heights[1]], routes, _SWIGLU)
        return vllm.combine(outputs.view(len(x), top_k, -1), weights)

    return layer
