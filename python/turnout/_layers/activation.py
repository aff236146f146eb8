"""The function between an expert's projections."""

import math
from dataclasses import KW_ONLY, astuple, dataclass

from turnout._base.arguments import choose

# In the order of turnout::ActivationKind.
_KINDS = {
    name: code
    for code, name in enumerate(("identity", "relu", "relu2", "silu", "gelu", "gelu_tanh", "situ"))
}


@dataclass(frozen=True)
class Activation:
    """With f the function that `kind` names, for gate g and up u:

        gated:    min(f(min(g, gate_limit)), output_limit) * (clamp(u, +-up_limit) + up_offset)
        ungated:  min(f(min(u, gate_limit)), output_limit)

    The kinds are "identity", "relu", "relu2", "gelu", "gelu_tanh", "silu", which is
    g * sigmoid(alpha * g), and "situ". With softcap(v, c) = c * tanh(v / c), situ is
    softcap(g, gate_softcap) * sigmoid(g), and replaces u by softcap(u, up_softcap).
    """

    kind: str = "silu"
    _: KW_ONLY
    alpha: float = 1.0
    gate_limit: float = math.inf
    output_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0
    gate_softcap: float = 4.0
    up_softcap: float = 25.0

    def __post_init__(self) -> None:
        choose("kind", self.kind, _KINDS)

    def _numbers(self) -> tuple[float, ...]:
        """A turnout::Activation."""
        return _KINDS[self.kind], *astuple(self)[1:]


NAMED = {kind: Activation(kind) for kind in _KINDS} | {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu_tanh"),
    "clamped": Activation("silu", gate_limit=10.0, up_limit=10.0),
    "oai": Activation("silu", alpha=1.702, gate_limit=7.0, up_limit=7.0, up_offset=1.0),
    "step": Activation("silu", output_limit=7.0, up_limit=7.0),
}


def as_activation(activation: str | Activation) -> Activation:
    if isinstance(activation, Activation):
        return activation
    return choose("activation", activation, NAMED)
