"""A model's RMS norms as `F.rms_norm`, which is one kernel where theirs take about eight."""

from __future__ import annotations

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout._base.pickling import in_saved_models
from turnout._generation.modules import (
    Mixin,
    Random,
    agree,
    fingerprint,
    mix_in,
    probed,
    stock_class,
)


@in_saved_models
class FusedNorm(Mixin):
    """Multiplies by the weight."""

    OFFSET = 0.0

    @staticmethod
    def normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch.rms_norm(x, weight.shape, weight, epsilon)

    def epsilon_in_use(self: Any) -> Any:
        return self.variance_epsilon if hasattr(self, "variance_epsilon") else self.eps

    def forward(self: Any, *arguments: Any, **named: Any) -> Any:
        weight = self._parameters.get("weight")
        if named or weight is None or weight.dtype != arguments[0].dtype:
            return self.stock.forward(self, *arguments, **named)
        return self.normalize(*arguments, weight, self.epsilon_in_use())


@in_saved_models
class FusedOffsetNorm(FusedNorm):
    """Multiplies by 1 + weight, a sum that would lose the weight's low bits in 16 bits."""

    OFFSET = 1.0

    @staticmethod
    def normalize(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        y = torch.rms_norm(x, weight.shape, None, epsilon)
        return torch.addcmul(y, y, weight)


def _probe(module: nn.Module) -> type | None:
    epsilon = vars(module).get("variance_epsilon", vars(module).get("eps"))
    if (
        not isinstance(epsilon, float)
        or [(name, each.dim()) for name, each in module.state_dict().items()] != [("weight", 1)]
        or len(inspect.signature(stock_class(module).forward).parameters) != 2
    ):
        return None
    random = Random()
    twin = random.twin(module)
    # The second row is so small that epsilon counts.
    x = random(1, 3, len(twin.weight)) * torch.tensor([[1], [epsilon**0.5], [100]])
    mixins = FusedNorm, FusedOffsetNorm
    return next((m for m in mixins if agree(m.normalize(x, twin.weight, epsilon), twin(x))), None)


def fuse_norm(module: nn.Module) -> bool:
    """Leaves alone any module that does not give the results of one of the two."""
    if "RMSNorm" not in type(module).__name__:
        return False
    if mixin := probed(fingerprint(module), partial(_probe, module)):
        mix_in(module, mixin)
    return mixin is not None
