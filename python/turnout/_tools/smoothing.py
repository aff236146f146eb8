"""SmoothQuant: moves a part of each input channel's range into the weights that multiply it.

A text is run through the model, to find what each layer's experts see and which norm it comes from.
A channel's scale is then max|input|^alpha / max|weight|^(1 - alpha), rounded to a power of two, so
that folding it into a 16-bit norm or router rounds nothing.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout._checkpoint.projection import Projection
from turnout._checkpoint.text import logits_of
from turnout._layers.linear import linear
from turnout._model.packing import RoutedExperts, activation_of
from turnout._model.sites import Expert, Site
from turnout._tools.rounding import RelativeError
from turnout._weights.packed import prepack
from turnout._weights.quantized import quantize


@dataclass
class Routes:
    x: Tensor  # [token, hidden]
    ids: Tensor  # [token, slot]
    weights: Tensor


@dataclass
class Fold:
    """Dividing the norm's weight and multiplying the readers' columns leaves a model as it was."""

    norm: str
    readers: list[str]  # The router and the shared experts.

    def factors(self, scales: Tensor) -> dict[str, Tensor]:
        return {self.norm: 1 / scales} | dict.fromkeys(self.readers, scales)


@torch.no_grad()
def record_routes(
    model: Any, paths: Sequence[str], windows: Sequence[Tensor], advance: Callable[[], None]
) -> dict[str, Routes]:
    seen: dict[str, list[tuple[Tensor, ...]]] = {path: [] for path in paths}

    def record(path: str, experts: Any, inputs: tuple[Tensor, ...]) -> None:
        x, ids, weights = inputs
        seen[path].append((x.cpu(), experts.expert_ids(ids).cpu(), weights.cpu()))

    with ExitStack() as hooks:
        for path in paths:
            experts = model.get_submodule(path)
            hooks.enter_context(experts.register_forward_pre_hook(partial(record, path)))
        for window in windows:
            logits_of(model, window)
            advance()
    return {path: Routes(*map(torch.cat, zip(*seen.pop(path), strict=True))) for path in paths}


def _trace(model: Any, ids: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Each module's first input, and each norm's output, as float32 rows."""
    inputs, outputs = {}, {}

    def record(path: str, module: Any, arguments: tuple[Any, ...], result: Any) -> None:
        if arguments and isinstance(arguments[0], Tensor) and arguments[0].dim() > 1:
            inputs[path] = arguments[0].flatten(0, -2).to(torch.float32, copy=True)
        if "Norm" in type(module).__name__ and isinstance(result, Tensor):
            outputs[path] = result.flatten(0, -2).to(torch.float32, copy=True)

    with ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(record, path)))
        logits_of(model, ids)
    return inputs, outputs


def _keeps_the_model(model: nn.Module, folds: dict[str, Fold], ids: Tensor) -> bool:
    """Whether the logits survive every fold, tried with powers of two and then undone."""
    expected = logits_of(model, ids).float()
    with ExitStack() as undo:
        for path, fold in folds.items():
            norm = model.get_parameter(fold.norm)
            scales = (2 ** (torch.arange(len(norm)) % 3)).to(norm)
            for key, factor in fold.factors(scales).items():
                parameter = model.get_parameter(key)
                undo.callback(parameter.copy_, parameter.clone())
                parameter.mul_(factor)

            def restore(_: Any, inputs: Any, scales: Tensor = scales) -> tuple[Tensor, ...]:
                return (inputs[0] * scales).to(inputs[0].dtype), *inputs[1:]

            undo.enter_context(model.get_submodule(path).register_forward_pre_hook(restore))
        found = logits_of(model, ids).float()
    return bool((found - expected).norm() <= 1e-3 * expected.norm())


@torch.no_grad()
def find_folds(model: nn.Module, ids: Tensor) -> dict[str, Fold]:
    """By the path of the experts. Empty if norms cannot take scales, as with `1 + weight`."""
    inputs, outputs = _trace(model, ids)
    parameters, folds = dict(model.named_parameters()), {}
    for path, module in model.named_modules():
        if not isinstance(module, RoutedExperts):
            continue
        x = inputs[path]
        norms = [f"{name}.weight" for name, output in outputs.items() if torch.equal(output, x)]
        readers = [f"{name}.weight" for name, rows in inputs.items() if torch.equal(rows, x)]
        if len(norms) == 1 and norms[0] in parameters:
            matrices = [key for key in readers if key in parameters and parameters[key].dim() == 2]
            folds[path] = Fold(norms[0], matrices)
    return folds if _keeps_the_model(model, folds, ids) else {}


ALPHAS = (None, 0.35, 0.5, 0.65, 0.8)  # None leaves the layer as it is.
# An expert that got fewer tokens is calibrated on tokens taken evenly from the whole layer's.
FEWEST_TOKENS = 16
LAYER_SAMPLE = 256
SEARCH_TOKENS = 64  # For each expert.
LARGEST_EXPONENT = 6  # Keeps float16 norms and weights in range.


@dataclass
class Smoothing:
    alpha: float | None
    input_scales: Tensor | None  # [hidden]: every expert reads the same input.
    inner_scales: dict[int, Tensor]  # [inner], by expert.
    power: int  # The activation is homogeneous of this degree in up.
    plain_error: float = 0.0  # Of the experts' outputs in W8A8, without smoothing.
    error: float = 0.0
    starved: int = 0

    def apply(self, index: int, expert: Expert) -> Expert:
        weights = {role: projection.weight for role, projection in expert.items()}
        biases = {role: projection.bias for role, projection in expert.items()}
        matrices = {role: weight for role, weight in weights.items() if isinstance(weight, Tensor)}
        if self.input_scales is not None:
            for role in matrices.keys() - {"down"}:
                matrices[role] = matrices[role] * self.input_scales.to(matrices[role])
        if index in self.inner_scales:
            scales = self.inner_scales[index].to(matrices["up"])
            matrices["up"] = matrices["up"] / scales[:, None]
            matrices["down"] = matrices["down"] * scales**self.power
            if (bias := biases["up"]) is not None:
                biases["up"] = bias / scales.to(bias)
        return {role: Projection(matrices[role], biases[role]) for role in expert}


def _power(site: Site) -> int:
    """The activation's degree in up, or 0 if up cannot be scaled, as under a clamp."""
    activation = activation_of(site)
    if activation is None:
        return 0
    if site.gated:
        is_linear = activation.up_limit == torch.inf and not activation.up_offset
        return int(is_linear and activation.kind != "situ")
    return {"relu": 1, "relu2": 2}.get(activation.kind, 0)


def _scales(inputs: Tensor, weights: Tensor, alpha: float, power: int = 1) -> Tensor:
    def log(peaks: Tensor) -> Tensor:
        return peaks.float().clamp(min=1e-5 * float(peaks.max()) + 1e-30).log2()

    exponents = (alpha * log(inputs) - (1 - alpha) * log(weights)) / power
    limit = LARGEST_EXPONENT // power
    return (exponents - exponents.median()).round().clamp(-limit, limit).exp2()


def _run(site: Site, expert: Expert, x: Tensor, in_8_bits: bool) -> tuple[Tensor, Tensor]:
    """The input of down, and the expert's output."""

    def project(role: str, rows: Tensor) -> Tensor:
        weight, bias = expert[role].weight, expert[role].bias
        assert isinstance(weight, Tensor)
        if in_8_bits:
            return linear(rows, prepack(quantize(weight, "int8"), "int8"), bias)
        return linear(rows, prepack(weight.to(rows.dtype)), bias)

    inner = site.activate(project("gate", x) if site.gated else None, project("up", x))
    return inner, project("down", inner)


def _evenly(count: int, most: int) -> Tensor:
    return torch.arange(min(count, most)) * count // min(count, most)


def _tokens_of(site: Site, routes: Routes, index: int) -> tuple[Tensor, Tensor, bool]:
    """An expert's inputs, what its outputs are multiplied by, and whether it was starved."""
    tokens, slots = (routes.ids == index).nonzero().T
    starved = len(tokens) < FEWEST_TOKENS
    if starved:
        tokens = _evenly(len(routes.x), LAYER_SAMPLE)
        slots = torch.zeros_like(tokens)
    x, weights = routes.x[tokens], routes.weights[tokens, slots, None].float()
    if site.weights_on_input:
        return (x * weights).to(x.dtype), torch.ones_like(weights), starved
    return x, weights, starved


def _weight_peaks(expert: Expert, roles: set[str]) -> Tensor:
    return torch.stack([expert[role].dequantize().abs().amax(0) for role in roles]).amax(0)


@torch.no_grad()
def search(site: Site, read: Callable[[int], Expert], routes: Routes, folds: bool) -> Smoothing:
    """The alpha with the least error in the layer's outputs. `folds`: a norm can take scales."""
    power = _power(site)
    trials = [Smoothing(alpha, None, {}, power) for alpha in (ALPHAS if folds or power else [None])]
    if folds:
        first = set(site.roles) - {"down"}
        peaks = torch.stack([_weight_peaks(read(e), first) for e in range(site.count)]).amax(0)
        for trial in trials:
            if trial.alpha is not None:
                trial.input_scales = _scales(routes.x.abs().amax(0), peaks, trial.alpha)
    errors, starved = [RelativeError() for _ in trials], 0
    for index in range(site.count):
        expert = read(index)
        x, weights, is_starved = _tokens_of(site, routes, index)
        starved += is_starved
        inner, expected = _run(site, expert, x, in_8_bits=False)
        inner_peaks, down_peaks = inner.abs().amax(0), _weight_peaks(expert, {"down"})
        # Weigh the sample's error by the number of tokens that the expert really got.
        sample = _evenly(len(x), SEARCH_TOKENS)
        weights = weights[sample] * (max(int((routes.ids == index).sum()), 1) / len(sample)) ** 0.5
        for trial, error in zip(trials, errors, strict=True):
            if trial.alpha is not None and power:
                trial.inner_scales[index] = _scales(inner_peaks, down_peaks, trial.alpha, power)
            rows = x[sample] if trial.input_scales is None else x[sample] / trial.input_scales.to(x)
            _, found = _run(site, trial.apply(index, expert), rows, in_8_bits=True)
            error.add(found * weights, expected[sample] * weights)
    for trial, error in zip(trials, errors, strict=True):
        trial.plain_error, trial.error, trial.starved = errors[0].value, error.value, starved
    return min(trials, key=lambda trial: trial.error)
