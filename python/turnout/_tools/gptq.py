"""GPTQ: rounds a matrix one input at a time, and lets the inputs that remain make up for the error.

Scales are chosen first, as they are without data, and inputs go in order of falling power. So the
result is an ordinary checkpoint, with no permutation for a reader to undo.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from turnout._checkpoint.encode import Scheme
from turnout._checkpoint.projection import Projection
from turnout._tools import rounding
from turnout._tools.visits import Visit
from turnout._weights.quantized import QuantizedWeight

# These gave the least error in Granite's experts on another text than the calibration's. With the
# usual damping of 0.01, and 2,000 tokens an expert, that error was larger than without GPTQ.
PRIOR_TOKENS = 1024
DAMPING = 0.25
TOKENS_AN_INPUT = 4  # With this many, the damping is higher by 1.
BLOCK_INPUTS = 32
# The weights and Hessians of the experts that are solved together have about this many values.
BATCH_VALUES = {"cpu": 2**24, "cuda": 2**28}


def _moments(rows: Tensor) -> Tensor:
    """With a mean diagonal of 1, unless all is zero."""
    rows = rows / rows.abs().max().clamp(min=1e-30) if len(rows) else rows
    moments = rows.T @ rows
    return moments.div_(moments.diagonal().mean().clamp(min=1e-30))


def _damped(moments: Tensor, tokens: int) -> Tensor:
    """The fewer tokens they rest on, the nearer to the identity, which means plain rounding.

    The unit is the median input's power, since a few outliers can make up most of the mean.
    """
    diagonal = moments.diagonal()
    damping = DAMPING + TOKENS_AN_INPUT * len(moments) / max(tokens, 1)
    diagonal.add_(damping * diagonal.median().clamp(min=0.01))
    return moments


def hessian_of(rows: Tensor) -> Tensor:
    return _damped(_moments(rows), len(rows))


def _factor(hessians: Tensor) -> Tensor:
    """Lower triangles with a unit diagonal, L D L^T = H."""
    factors, failures = torch.linalg.cholesky_ex(hessians)
    # Only rounding can make a damped Hessian indefinite. The identity then means plain rounding.
    if (failed := failures != 0).any():
        factors[failed] = torch.eye(hessians.shape[-1], device=hessians.device)
    return factors / factors.diagonal(dim1=1, dim2=2)[:, None]  # type: ignore[no-any-return]


def solve(
    weights: Sequence[Sequence[Tensor]], hessians: Sequence[Tensor], scheme: Scheme
) -> list[list[QuantizedWeight]]:
    """`weights[e]` are matrices [out, in] whose inputs have the second moments `hessians[e]`.

    With errors E = W - Q, the loss tr(E H E^T) is a weighted sum of the squares of E L. Its column
    j depends only on inputs from j on, so each is rounded in turn, from the last to the first.
    """
    starts = [rounding.round_together(each, scheme) for each in weights]
    orders = [hessian.diagonal().argsort(stable=True) for hessian in hessians]
    factors = _factor(torch.stack([h[o][:, o] for h, o in zip(hessians, orders, strict=True)]))

    def arrange(matrices: Sequence[Sequence[Tensor | None]]) -> Tensor:
        """[expert, input, output], with inputs in order."""
        joined = (torch.cat([m.T for m in each if m is not None], dim=1) for each in matrices)
        return torch.stack([m[order] for m, order in zip(joined, orders, strict=True)]).float()

    errors = arrange(weights)  # Each row holds its weights until it is rounded.
    steps = arrange([[rounding.steps_of(each) for each in start] for start in starts])
    zeros = None
    if not scheme.symmetric:
        zeros = arrange([[rounding.zeros_of(each) for each in start] for start in starts])
    levels, code = torch.empty_like(errors), starts[0][0]._rules.code
    for end in range(errors.shape[1], 0, -BLOCK_INPUTS):
        first = max(end - BLOCK_INPUTS, 0)
        targets = errors[:, first:end].baddbmm(factors[:, end:, first:end].mT, errors[:, end:])
        within = factors[:, first:end, first:end].mT.contiguous()
        for j in reversed(range(first, end)):
            row, i = slice(j, j + 1), j - first
            target = targets[:, i : i + 1].baddbmm(
                within[:, i : i + 1, i + 1 :], errors[:, j + 1 : end]
            )
            exact = target.div_(steps[:, row]).nan_to_num_(0)  # A step may be zero.
            level = rounding.nearest_levels(exact, code, None if zeros is None else zeros[:, row])
            levels[:, row] = level
            errors[:, row].addcmul_(level, steps[:, row], value=-1)
    results = []
    for start, chosen, order in zip(starts, levels, orders, strict=True):
        parts = chosen[order.argsort()].T.split([each.shape[0] for each in start])
        results.append([rounding.with_levels(*pair) for pair in zip(start, parts, strict=True)])
    return results


def solve_layer(
    x: Tensor, visits: Iterator[Visit], scheme: Scheme
) -> Iterator[tuple[dict[str, Projection], dict[str, Projection]]]:
    """Each expert in floats and quantized. `x` is the layer's input.

    A token counts with its route's weight. For gate and up, an expert's own tokens are blended with
    PRIOR_TOKENS' worth of all of `x`. down reads channels that no other expert has.
    """
    prior = _moments(x)

    def first_hessian(visit: Visit) -> Tensor:
        own = _moments(visit.x * visit.weights.abs().sqrt())
        return _damped(own.lerp_(prior, PRIOR_TOKENS / (PRIOR_TOKENS + len(visit.x))), len(x))

    def down_hessian(visit: Visit) -> Tensor:
        return hessian_of(visit.inner * visit.weights.abs().sqrt())

    for visit in visits:
        outputs, inputs = visit.expert["up"].weight.shape
        size = max(inputs, outputs) * (inputs + 2 * outputs)
        batch = [visit, *islice(visits, max(BATCH_VALUES[x.device.type] // size - 1, 0))]
        results = [dict(each.expert) for each in batch]
        first = [role for role in visit.expert if role != "down"]
        for roles, hessian in ((first, first_hessian), (["down"], down_hessian)):
            floats = [[floats_of(each.expert[role]) for role in roles] for each in batch]
            solved = solve(floats, [hessian(each) for each in batch], scheme)
            for result, weights in zip(results, solved, strict=True):
                for role, weight in zip(roles, weights, strict=True):
                    result[role] = replace(result[role], weight=weight)
        yield from zip((each.expert for each in batch), results, strict=True)


def floats_of(projection: Projection) -> Tensor:
    assert isinstance(projection.weight, Tensor)
    return projection.weight
