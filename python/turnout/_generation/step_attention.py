"""An attention module for one token a sequence, in few kernels.

It serves the modules that project to q, k and v, may normalize and rotate the first two, attend,
and project back. Whether a module is one is found by running both on random values.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from turnout._generation.attention import ConfigView, additive, attend_once, family_function
from turnout._generation.joining import Linear, direct, joined, out_features
from turnout._generation.modules import Call, Random, agree, fingerprint, probed, takes_usual_inputs

_INPUTS = ("q_proj", "k_proj", "v_proj")
_PROJECTIONS = (*_INPUTS, "o_proj")
_NORMS = ("q_norm", "k_norm")


class Shared:
    """What all layers of a step derive from the same tensors. Clear it after each step."""

    def __init__(self) -> None:
        self.is_compiled = False
        self._known: dict[Any, tuple[Tensor, Tensor]] = {}

    def clear(self) -> None:
        self._known.clear()

    def additive(self, mask: Tensor | None) -> Tensor | None:
        if mask is None or mask.dtype == torch.float32:
            return mask
        if id(mask) not in self._known:
            self._known[id(mask)] = mask, additive(mask)
        return self._known[id(mask)][1]

    def rotation(self, rotate: Any, angles: tuple[Tensor, Tensor], heads: Tensor) -> Tensor:
        """The rotary embedding as a matrix for each sequence: one kernel, where it takes five."""
        width = heads.shape[-1]
        if (key := (id(angles[0]), rotate, width, heads.dtype)) not in self._known:
            basis = torch.eye(width, dtype=heads.dtype, device=heads.device)[None, :, None]
            basis = basis.expand(len(angles[0]), -1, -1, -1)
            rotated = rotate(basis, basis[:, :1], *angles)[0].squeeze(2)
            self._known[key] = angles[0], rotated.to(heads.dtype).expand(len(heads), -1, -1)
        return self._known[key][1]


class _Form(NamedTuple):
    rotates: bool
    normalizes_heads: bool  # Each apart, rather than all of a token's together.


def _apart(layers: list[Linear], x: Tensor) -> Tensor:
    return torch.cat([layer(x) for layer in layers], -1)


def _multiply(linear: Any, x: Tensor) -> Tensor:
    """For one token a compiled sum is faster than cuBLAS, and takes in what follows it."""
    if not (torch.compiler.is_compiling() and len(x) == 1 and type(linear) is nn.Linear):
        return linear(x)  # type: ignore[no-any-return]
    y = (x.float() * linear.weight).sum(1)
    return (y if linear.bias is None else y + linear.bias).to(x.dtype)[None]


class StepAttention(nn.Module):
    """`slot` is its layer of the cache. A compiled call gets it as an argument."""

    def __init__(self, module: Any, form: _Form, sizes: list[int], shared: Shared) -> None:
        super().__init__()
        inputs = [module._modules[name] for name in _INPUTS]
        # Plain attributes, since nn.Module's lookup of children is slow.
        vars(self).update(
            project=joined(inputs) or partial(_apart, list(map(direct, inputs))),
            project_back=direct(module.o_proj),
            norms=[module._modules[name] for name in _NORMS if name in module._modules],
            rotate=family_function(module, "apply_rotary_pos_emb") if form.rotates else None,
            sinks=module._parameters.get("sinks"),
        )
        self.width, self.scale, self.normalizes_heads = module.head_dim, module.scaling, form[1]
        self.heads = [size // self.width for size in sizes]
        self.shared = shared
        self.slot: Any = None

    def _normalized(self: Any, norm: Callable[[Tensor], Tensor], heads: Tensor) -> Tensor:
        return norm(heads) if self.normalizes_heads else norm(heads.flatten(1)).view_as(heads)

    def __call__(
        self: Any,
        hidden_states: Tensor,
        *,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        slot: Any = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        batch, is_compiling = hidden_states.shape[0], torch.compiler.is_compiling()
        slot = self.slot if slot is None else slot
        heads = _multiply(self.project, hidden_states.view(batch, -1)).view(batch, -1, self.width)
        if self.norms:
            query, key, value = heads.split_with_sizes(self.heads, 1)
            query = self._normalized(self.norms[0], query).to(slot.dtype)
            key = self._normalized(self.norms[1], key).to(slot.dtype)
            value = value.to(slot.dtype)
        else:
            heads = heads.to(slot.dtype)
            query, key, value = heads.split_with_sizes(self.heads, 1)
        rotates = self.rotate is not None and position_embeddings is not None
        if rotates and is_compiling:  # It joins the kernel of the norms.
            query, key = self.rotate(query[:, :, None], key[:, :, None], *position_embeddings)
        elif rotates:
            rotation = self.shared.rotation(self.rotate, position_embeddings, query)
            if self.norms:
                query, key = query.bmm(rotation), key.bmm(rotation)
            else:
                query, key, _ = heads.bmm(rotation).split_with_sizes(self.heads, 1)
        shape = batch, self.heads[1], -1, self.width
        keys, values = slot.update(key.view(shape), value.view(shape))
        if not is_compiling:
            attention_mask = self.shared.additive(attention_mask)
        result = attend_once(
            query.view(shape), keys, values, attention_mask, self.scale, self.sinks
        )
        result = _multiply(self.project_back, result.reshape(batch, -1).to(hidden_states.dtype))
        return result.view(batch, 1, -1), None


class _Past(DynamicLayer):
    """Stands in for a cache, or for a layer of one. A module that asks it for more fails."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self._past, self.dtype = (keys, values), keys.dtype

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        self.written = torch.cat((keys, values), 1)
        return torch.cat((self._past[0], keys), 2), torch.cat((self._past[1], values), 2)


def _probe(module: Any, sizes: list[int]) -> _Form | None:
    if not takes_usual_inputs(module):
        return None
    random, width, batch, past = Random(), module.head_dim, 3, 5
    # The large sequence meets any clamp or cap, and the far position any scale that grows with it.
    x = random(batch, 1, 8) * torch.tensor([0.1, 0.3, 8]).view(-1, 1, 1)
    positions = torch.tensor([[past], [1 << 20], [past]])
    linears = {
        name: Call(partial(nn.functional.linear, weight=random(size, 8)))
        for name, size in zip(_INPUTS, sizes, strict=True)
    }
    config = ConfigView(vars(module)["config"], "eager")
    twin = random.twin(module, **linears, o_proj=Call(torch.sin), config=config)
    cache = _Past(*random(2, batch, sizes[1] // width, past, width))
    mask = torch.zeros(batch, 1, 1, past + 1).index_fill(3, torch.tensor(1), -1e30)
    name = "cache" if "cache" in inspect.signature(twin.forward).parameters else "past_key_values"
    by_head = "q_norm" not in twin._modules or twin.q_norm.weight.numel() == width
    forms, tried = [_Form(False, by_head)], False
    if "apply_rotary_pos_emb" in inspect.unwrap(twin.forward).__code__.co_names:
        forms.append(_Form(True, by_head))
    for angles in {width, width // 2, width // 4}:  # Families differ in how many they take.
        inputs: dict[str, Any] = {
            "position_embeddings": tuple(random(2, batch, 1, angles)),
            "attention_mask": mask,
            "position_ids": positions,
            name: cache,
        }
        try:
            expected = twin(hidden_states=x.clone(), **inputs)[0], cache.written
        except RuntimeError:
            continue
        tried = True
        for form in list(forms):
            ours = StepAttention(twin, form, sizes, Shared())
            ours.slot = cache
            found = ours(x, **inputs)[0], cache.written
            if not all(agree(a, b, 1e-3) for a, b in zip(found, expected, strict=True)):
                forms.remove(form)
    return forms[0] if tried and forms else None


def for_decoding(module: Any, shared: Shared) -> StepAttention | None:
    """None if the module computes anything else. Keep it for one generation."""
    children = module._modules.keys()
    if children - {*_NORMS} != {*_PROJECTIONS} or not hasattr(module, "layer_idx"):
        return None
    sizes = [out_features(module._modules[name]) for name in _INPUTS]
    form = probed((fingerprint(module, _PROJECTIONS), *sizes), partial(_probe, module, sizes))
    return None if form is None else StepAttention(module, form, sizes, shared)
