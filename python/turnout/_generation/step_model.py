"""A shadow of a model for steps of one token a sequence. It shares the model's weights."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from turnout._generation import blocks, cpu_step, step_attention
from turnout._generation.attention import ConfigView, FastAttention
from turnout._generation.modules import (
    Call,
    Random,
    agree,
    fingerprint,
    probed,
    shadow,
    takes_usual_inputs,
)
from turnout._generation.step_attention import Shared, StepAttention
from turnout._generation.step_cache import StepCache


class _CpuAttention(cpu_step.NativeAttention, StepAttention):
    pass


class _Form(NamedTuple):
    """Of a layer that adds its attention's output, and then its MLP's, each of a norm's."""

    children: tuple[str, ...]  # In the order in which they run.
    multiplier: float


def _run_layer(
    parts: tuple[Callable[..., Any], ...], multiplier: float, x: Tensor, **inputs: Any
) -> Tensor:
    first_norm, attention, second_norm, mlp = parts
    x = torch.add(x, attention(first_norm(x), **inputs)[0], alpha=multiplier)
    y = mlp(second_norm(x))
    return torch.add(x, y[0] if isinstance(y, tuple) else y, alpha=multiplier)


@functools.cache
def compiled_layer() -> Any:
    """The modules are arguments, so one compilation serves all layers that are alike."""
    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # A note on its choices.
    return torch.compile(_run_layer)


def _probe(layer: nn.Module, attention: str, gives_tuple: frozenset[str]) -> _Form | None:
    if not takes_usual_inputs(layer):
        return None
    random, order = Random(), []
    inputs = {"position_embeddings": (random(1), random(1)), "attention_mask": random(1)}

    def stand_in(name: str, weight: Tensor, hidden_states: Tensor, **named: Any) -> Any:
        order.append(name)
        expected = inputs if name == attention else {}
        if any(named.get(key) is not value for key, value in expected.items()):
            raise ValueError("the layer changes its attention's inputs")
        y = hidden_states @ weight
        return (y, None) if name in gives_tuple else y

    parts = {name: Call(functools.partial(stand_in, name, random(8, 8))) for name in layer._modules}
    x = random(3, 1, 8) * torch.tensor([1, 100, 1e5]).view(-1, 1, 1)
    expected, children = random.twin(layer, **parts)(x.clone(), **inputs), tuple(order)
    if len(children) != 4 or children[1] != attention or not isinstance(expected, Tensor):
        return None
    for multiplier in (1.0, *(value for value in vars(layer).values() if type(value) is float)):
        found = _run_layer(tuple(parts[name] for name in children), multiplier, x, **inputs)
        if agree(found, expected):
            return _Form(children, multiplier)
    return None


def _form_of(layer: nn.Module) -> _Form | None:
    """For a layer whose children are already those for decoding."""
    children = layer._modules
    attentions = [name for name, child in children.items() if isinstance(child, StepAttention)]
    if len(children) != 4 or len(attentions) != 1 or layer._parameters or layer._buffers:
        return None
    tuples = {*attentions, *(name for name, each in children.items() if getattr(each, "extra", ()))}
    key = fingerprint(layer, tuple(children)), frozenset(tuples)
    return probed(key, functools.partial(_probe, layer, attentions[0], key[1]))


class _StepLayer(nn.Module):
    def __init__(self, layer: Any, form: _Form, shared: Shared) -> None:
        super().__init__()
        parts = tuple(layer._modules[name] for name in form.children)
        vars(self).update(layer=layer, parts=parts, multiplier=form.multiplier, shared=shared)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)  # Some models ask a layer which mask it takes.

    def __call__(self: Any, x: Tensor, *arguments: Any, **named: Any) -> Any:
        if arguments:
            return self.layer(x, *arguments, **named)
        run = compiled_layer() if self.shared.is_compiled else _run_layer
        return run(
            self.parts,
            self.multiplier,
            x,
            position_embeddings=named.get("position_embeddings"),
            attention_mask=self.shared.additive(named.get("attention_mask")),
            slot=self.parts[1].slot,
        )


class StepModel:
    """`is_fixed` prepares it for a CUDA graph, and otherwise for a CPU."""

    def __init__(self, model: Any, cache: Any, is_fixed: bool) -> None:
        self._shared, self._dtype, self._is_fixed = Shared(), model.dtype, is_fixed
        self._attentions: list[tuple[int, StepAttention]] = []
        self._shadows: list[nn.Module] = []
        self.has_step_layers = False
        self._model = self._of(model)
        if len(self._attentions) == sum(isinstance(m, FastAttention) for m in model.modules()):
            # They take either kind of mask, and some releases make the eager kind on the host.
            for members in map(vars, self._shadows):
                if "config" in members:
                    members["config"] = ConfigView(members["config"], "sdpa")
        in_float32 = (
            ()
            if is_fixed
            else {index for index, each in self._attentions if type(each) is StepAttention}
        )
        self.cache = StepCache(cache, is_fixed, in_float32)
        for index, attention in self._attentions:
            attention.slot = self.cache.layers[index]

    def _of(self, module: Any) -> Any:
        if not module._modules:
            return module if self._is_fixed else cpu_step.norm_for_decoding(module)
        if "q_proj" in module._modules:
            if attention := step_attention.for_decoding(module, self._shared):
                if not self._is_fixed and cpu_step.suits_kernel(attention):
                    attention = _CpuAttention(attention)
                self._attentions.append((module.layer_idx, attention))
            return attention or module
        if hasattr(experts := module._modules.get("experts"), "block_for_decoding"):  # PEFT's.
            return experts.block_for_decoding(module, self._dtype, self._is_fixed)
        if block := blocks.for_decoding(module, self._dtype, self._is_fixed):
            return block
        changed = {
            name: new
            for name, child in module._modules.items()
            if child is not None and name != "experts" and (new := self._of(child)) is not child
        }
        if not changed:
            return module
        self._shadows.append(result := shadow(module, **changed))
        if (form := _form_of(result)) is None:
            return result
        self.has_step_layers = True
        return _StepLayer(result, form, self._shared)

    def __call__(self, inputs: dict[str, Any], compiled: bool = False) -> Any:
        self._shared.is_compiled = compiled
        try:
            return self._model.forward(**inputs)
        finally:
            self._shared.clear()
