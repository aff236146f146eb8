"""Random experts, and their check against the reference."""

import torch
from torch.nn.functional import gelu, silu

import turnout
from support.checks import TIGHT, assert_rows_close
from support.weights import FLOAT, random_weight
from turnout import _reference

# Written from the models' own definitions, for gate g and up u.
ACTIVATIONS = {
    "identity": lambda g, u=1: g * u,
    "relu": lambda g, u=1: g.relu() * u,
    "relu2": lambda g, u=1: g.relu() ** 2 * u,
    "silu": lambda g, u=1: silu(g) * u,
    "gelu": lambda g, u=1: gelu(g) * u,
    "gelu_tanh": lambda g, u=1: gelu(g, approximate="tanh") * u,
    "swiglu": lambda g, u: silu(g) * u,
    "geglu": lambda g, u: gelu(g, approximate="tanh") * u,
    "clamped": lambda g, u: silu(g.clamp(max=10)) * u.clamp(-10, 10),
    "oai": lambda g, u: g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
    "step": lambda g, u: silu(g).clamp(max=7) * u.clamp(-7, 7),
    "situ": lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
}


class Layer:
    """The arguments of `turnout.Experts`, which also define its reference."""

    def __init__(self, format=FLOAT, activation="silu", **parts):
        self.format, self.activation, self.parts = format, activation, parts
        self.experts, self.inner, self.hidden = parts["up"].shape

    def build(self, backend):
        options = {"activation": self.activation, "compute": self.format.compute}
        return backend.once(turnout.Experts, **self.parts, **options)

    def on_gpu(self):
        options = {"activation": self.activation, "compute": self.format.compute}
        return turnout.Experts(**self.parts, **options, device="cuda")

    def reference(self, rounding_alike=False):
        rounding = {"compute": self.format.compute, "block": self.format.block}
        return _reference.Experts(
            **self.parts,
            activation=ACTIVATIONS[self.activation],
            **(rounding if rounding_alike else {}),
        )

    def inputs(self, tokens, top_k=2, dtype=torch.bfloat16):
        """`x`, ids with repeats, and weights."""
        x = torch.randn(tokens, self.hidden).to(dtype)
        ids = torch.randint(self.experts, (tokens, top_k), dtype=torch.int32)
        return x, ids, 0.2 + torch.rand(tokens, top_k)

    def check(self, y, x, ids, weights, expert_map=None):
        tolerance = _reference.ROW_TOLERANCE[self.format.compute]
        assert_rows_close(y, self.reference()(x, ids, weights, expert_map), tolerance)
        if self.format.compute:
            self.check_tightly(y, x, ids, weights, expert_map)

    def check_tightly(self, y, x, ids, weights, expert_map=None):
        # A sum that differs in its last bit can round to the next 8-bit code between the two
        # GEMMs. That moves a few rows by part of the rounding's error, and leaves the rest.
        expected = self.reference(rounding_alike=True)(x, ids, weights, expert_map)
        assert_rows_close(y, expected, _reference.ROW_TOLERANCE[self.format.compute] / 2)
        errors = _reference.row_errors(y, expected)[expected.any(-1)]
        assert len(errors) < 8 or errors.median() <= TIGHT


def random_layer(
    format=FLOAT,
    dtype=torch.bfloat16,
    shape=(4, 200, 136),
    gated=True,
    biases=False,
    activation="silu",
    **options,
):
    """`shape` is (experts, hidden, inner). By default both widths end in a partial K block."""
    experts, hidden, inner = shape
    shapes = {"up": (experts, inner, hidden), "down": (experts, hidden, inner)}
    if gated:
        shapes["gate"] = shapes["up"]
    parts = {name: random_weight(format, size, dtype) for name, size in shapes.items()}
    if biases:
        parts |= {f"{name}_bias": torch.randn(size[:2]).to(dtype) for name, size in shapes.items()}
    return Layer(format, activation, **parts, **options)


def ids_with_counts(counts):
    """One route a token, in random order, that gives expert e `counts[e]` rows."""
    ids = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return ids[torch.randperm(len(ids))].int()[:, None]
