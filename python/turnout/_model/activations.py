"""Finds the fused activation that equals a model's own, by running both."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from turnout._layers.activation import NAMED, Activation
from turnout._layers.moe import Experts
from turnout._model.sites import Site

# Tells gelu from its tanh approximation, which is up to 5e-4 away.
TOLERANCE = 5e-5


def _candidates(module: nn.Module) -> Iterator[Activation]:
    """A config's `hidden_act` can be wrong, so the module's numbers only suggest what to try."""
    yield from (NAMED[kind] for kind in ("silu", "relu2", "relu", "gelu_tanh", "gelu"))
    numbers = {key: value for key, value in vars(module).items() if type(value) in (int, float)}
    alphas = [1.0, *(value for key, value in numbers.items() if "alpha" in key)]
    for limit in (value for key, value in numbers.items() if "limit" in key):
        yield Activation("silu", output_limit=limit, up_limit=limit)
        for alpha in alphas:
            for offset in (0.0, 1.0):
                yield Activation(alpha=alpha, gate_limit=limit, up_limit=limit, up_offset=offset)
    yield from NAMED.values()


def _fused(activation: Activation, pairs: Tensor, gated: bool) -> Tensor:
    """The kernel's result for rows of (gate, up), through an expert with one inner channel."""
    gate, up = torch.eye(2, dtype=torch.float32, device="cpu")[:, None]
    expert = Experts(up, gate.T, gate if gated else None, activation)
    ones = pairs.new_ones(len(pairs), 1)
    result: Tensor = expert(pairs, ones.int() - 1, ones)
    return result[:, :1]


@torch.no_grad()
def find_activation(
    module: nn.Module, activate: Callable[[Tensor | None, Tensor], Tensor], gated: bool
) -> Activation | None:
    """None if no fused activation matches. The inputs reach far beyond any model's clamps."""
    sizes = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    values = torch.cat((-sizes, sizes))
    pairs = torch.cartesian_prod(values, values)
    expected = activate(pairs[:, :1] if gated else None, pairs[:, 1:])
    # An error in the gate's function is multiplied by up, so the tolerance is too.
    allowed = TOLERANCE * (expected.abs() + pairs[:, 1:].abs().clamp(min=1))
    for activation in _candidates(module):
        if ((_fused(activation, pairs, gated) - expected).abs() <= allowed).all():
            return activation
    return None


def activation_of(site: Site) -> Activation | None:
    return find_activation(site.module, site.activate, site.gated)
