"""A layer's random weights, with the FP64 reference over them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from turnout import _reference
from turnout._bench.spec import LayerSpec, Shape
from turnout._weights.formats import Format
from turnout._weights.quantized import QuantizedWeight, Weight, format_table, quantize

_SEED = 1 << 30  # Far from the seeds of the inputs, which are their token counts.
_WINDOW_STEP = 4099  # A prime, so that no expert's row lines up with another expert's.


@dataclass(frozen=True)
class FloatWeights:
    """bfloat16 weights, laid out as transformers has them."""

    shape: Shape
    gate_up: Tensor  # [expert, gate then up, hidden], or only up without a gate
    down: Tensor  # [expert, hidden, inner]

    def projections(self) -> dict[str, Tensor]:
        inner = self.shape.inner
        gate = {"gate": self.gate_up[:, :inner]} if self.shape.gated else {}
        return {"up": self.gate_up[:, -inner:], "down": self.down, **gate}


def _random_matrices(experts: int, rows: int, columns: int, generator: torch.Generator) -> Tensor:
    # Experts are copies of shifted windows on one draw, since a CPU draws 100 M numbers a second.
    size = rows * columns + experts * _WINDOW_STEP
    draw = torch.empty(size, dtype=torch.bfloat16, device=generator.device)
    draw.normal_(std=columns**-0.5, generator=generator)
    return draw.as_strided((experts, rows, columns), (_WINDOW_STEP, columns, 1)).contiguous()


def random_weights(shape: Shape, device: torch.device, seed: int = 0) -> FloatWeights:
    generator = torch.Generator(device).manual_seed(seed)
    up_rows = shape.inner * (2 if shape.gated else 1)
    return FloatWeights(
        shape,
        _random_matrices(shape.experts, up_rows, shape.hidden, generator),
        _random_matrices(shape.experts, shape.hidden, shape.inner, generator),
    )


def _random_blocks(source: FloatWeights, rules: Format) -> dict[str, Weight]:
    """`quantize` writes none of GGUF's formats, so these are random blocks of a fitting size."""
    generator = torch.Generator().manual_seed(source.shape.experts)
    pool = torch.randint(256, (1 << 15, rules.block_bytes), generator=generator, dtype=torch.uint8)
    pool[:, [offset + 1 for offset in rules.float16_offsets]] &= 0xBF  # Scales under 2.
    values = rules.decode_blocks(pool.view(16, -1)).view(len(pool), -1) * source.shape.hidden**0.5
    spreads, means = torch.std_mean(values, 1)
    fits = (spreads > 0.25) & (means.abs() < spreads / 2) & (values.abs().amax(1) < 8)
    pool, means = pool[fits], means[fits]
    # Most blocks that have a minimum lean one way. At these odds, the two sides cancel.
    odds = torch.where(means > 0, -means.clamp(max=0).sum(), means.clamp(min=0).sum())

    def like(weight: Tensor) -> QuantizedWeight:
        grid = *weight.shape[:-1], weight.shape[-1] // rules.block_inputs
        blocks = pool[odds.multinomial(math.prod(grid), True, generator=generator).view(grid)]
        return QuantizedWeight.from_gguf(blocks.flatten(-2).to(weight.device), rules.gguf_type)

    return {name: like(weight) for name, weight in source.projections().items()}


def _in_format(source: FloatWeights, spec: LayerSpec) -> dict[str, Weight]:
    if spec.format == "bf16":
        return {name: weight.to(spec.dtype) for name, weight in source.projections().items()}
    if (rules := format_table()[spec.format]).gguf_type:
        return _random_blocks(source, rules)
    if spec.format == "nvfp4" and spec.shape.gated:
        # Checkpoints give an expert's gate and up one global scale, and peers need that.
        both, inner = quantize(source.gate_up, "nvfp4"), spec.shape.inner
        halves = zip(both.codes.split(inner, 1), both.scales.split(inner, 1), strict=True)
        gate, up = (replace(both, codes=c.contiguous(), scales=s.contiguous()) for c, s in halves)
        return {"up": up, "down": quantize(source.down, "nvfp4"), "gate": gate}
    return {
        name: quantize(weight.to(spec.dtype), spec.format, spec.group_size, not spec.zero_points)
        for name, weight in source.projections().items()
    }


def clamped_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)


class LayerWeights:
    """Every tensor of one layer, in the portable form. What the layer lacks is None or empty."""

    def __init__(self, source: FloatWeights, spec: LayerSpec) -> None:
        shape, device = spec.shape, source.down.device
        generator = torch.Generator(device).manual_seed(_SEED)

        def draw(*size: int, std: float = 1.0) -> Tensor:
            return (torch.randn(size, generator=generator, device=device) * std).to(spec.dtype)

        self.spec, self.source = spec, source
        self.routed = _in_format(source, spec)
        self.shared: dict[str, Weight] = {}
        if spec.shared:
            self.shared = _in_format(
                random_weights(shape._replace(experts=1), device, _SEED + 1), spec
            )
        self.biases = {
            f"{name}_bias": draw(*weight.shape[:2])
            for name, weight in self.routed.items()
            if spec.oai
        }
        self.router = draw(shape.experts, shape.hidden, std=shape.hidden**-0.5)
        self.shared_gate = (
            draw(1, shape.hidden, std=shape.hidden**-0.5) if spec.shared_gate else None
        )
        # Large enough to change the routing of many tokens, and too small to skew the load much.
        self.router_bias = draw(shape.experts, std=0.1) if spec.oai else None
        is_sigmoid = spec.routing.scoring == "sigmoid"
        self.selection_bias = draw(shape.experts, std=0.01).float() if is_sigmoid else None

    def bytes_read(self, experts_hit: float) -> float:
        """Of weights, in one call."""
        routed = sum(part.nbytes for part in (*self.routed.values(), *self.biases.values()))
        router = [] if self.spec.from_logits else [self.router, self.shared_gate]
        always = sum(part.nbytes for part in (*self.shared.values(), *router) if part is not None)
        return experts_hit * routed / self.spec.shape.experts + always

    def reference_logits(self, x: Tensor) -> Tensor:
        logits = x.double() @ self.router.double().T
        return logits if self.router_bias is None else logits + self.router_bias

    def reference_routes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        options = self.spec.routing._asdict()
        return _reference.route(logits, self.spec.shape.top_k, bias=self.selection_bias, **options)

    def reference(self, x: Tensor, logits: Tensor) -> Tensor:
        def experts(**tensors: Any) -> _reference.Experts:
            if self.spec.oai or not self.spec.shape.gated:
                tensors["activation"] = clamped_swiglu if self.spec.oai else torch.relu
            return _reference.Experts(**tensors)

        y = experts(**self.routed, **self.biases)(x, *self.reference_routes(logits))
        if not self.shared:
            return y
        gate = torch.ones_like(y[:, :1])
        if self.shared_gate is not None:
            gate = (x.double() @ self.shared_gate.double().T).sigmoid()
        return y + experts(**self.shared)(x, torch.zeros_like(gate), gate)
