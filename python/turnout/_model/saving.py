"""`save_pretrained` for a packed model, which writes its codes as a standard checkpoint."""

import copy
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import utils
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.hub import convert_file_size_to_int

from turnout._base.arguments import check_tensor
from turnout._checkpoint.encode import Scheme, config_of
from turnout._checkpoint.files import Tensors
from turnout._checkpoint.projection import Projection, pack_halves
from turnout._checkpoint.shards import Shards
from turnout._checkpoint.target import Target
from turnout._model.checkpoint import Reader
from turnout._model.inventory import Inventory, Slot, linear_slot
from turnout._model.layouts import Layout, Stock, choose_layout
from turnout._model.sites import Expert, Site
from turnout._weights.formats import FLOAT_FORMATS
from turnout._weights.quantized import QuantizedWeight

_REPLACED = re.compile(
    r"(generation_)?config\.json|model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
)
# Options of transformers that ask for what is always done, or that only an upload needs.
_ALWAYS = {"safe_serialization": True, "save_original_format": True, "save_peft_format": True}
_ALWAYS |= {"push_to_hub": False}


class _Folder(Target):
    """As transformers does, this replaces only the config and the weights, in any folder."""

    def check(self, source: Path | None = None, names: Sequence[str] = ()) -> list[str]:
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"{self.folder} is a file; pass a folder")
        return [path.name for path in self.folder.glob("*") if _REPLACED.fullmatch(path.name)]


@dataclass(frozen=True)
class _Kind:
    """What a group of the config says about a quantized matrix."""

    scheme: Scheme
    has_order: bool
    has_input_scale: bool

    @property
    def is_plain(self) -> bool:
        return not (self.has_order or self.has_input_scale)

    def group(self, targets: Sequence[str]) -> dict[str, Any]:
        group = self.scheme.group(targets)
        if self.has_order:
            group["weights"] |= {"actorder": "group"}
        if self.has_input_scale:
            group["input_activations"] |= {"strategy": "tensor", "dynamic": False}
        return group

    def encode(self, projection: Projection) -> dict[str, Tensor]:
        weight, more = projection.weight, {}
        assert isinstance(weight, QuantizedWeight)
        if projection.order is not None:  # Files have the columns in the order of the inputs.
            columns, codes = projection.order.argsort(), weight.codes
            if weight.format == "int4":
                codes = torch.stack((codes & 15, codes >> 4), -1).flatten(1)
            codes = codes[:, columns]
            codes = pack_halves(codes) if weight.format == "int4" else codes
            weight = replace(weight, codes=codes)
            more["weight_g_idx"] = (columns // (weight.group_size or len(columns))).int()
        if self.has_input_scale and projection.input_scale is not None:
            more["input_scale"] = projection.input_scale.reshape(1)
        return self.scheme.encode(weight) | more


def _dividing(group_size: int, widths: Sequence[int]) -> int:
    """Other readers need groups that divide each row. Smaller ones can repeat the same scales."""
    sizes = (size for size in (group_size, 64, 32) if 0 < size <= group_size)
    return next((size for size in sizes if not any(width % size for width in widths)), group_size)


def _kind(slot: Slot, role: str, site: Site | None = None) -> _Kind | None:
    """None for floats."""
    spec = slot.spec(role)
    if spec.format in FLOAT_FORMATS:
        return None
    size = _dividing(spec.group_size, (site.hidden, site.inner) if site else (spec.in_features,))
    weight_only = slot.layout.compute not in ("int8", "fp8") and "8" in spec.format
    scheme = Scheme(spec.format, size, not spec.has_zeros, weight_only)
    has_scale = scheme.quantizes_inputs and slot.extra(role, "input_scale") is not None
    return _Kind(scheme, slot.extra(role, "order") is not None, has_scale)


def _with_scales_of(scheme: Scheme, weight: QuantizedWeight) -> QuantizedWeight:
    """The same values, with a scale for each row and for each of the scheme's groups."""
    if weight._rules.block_inputs:
        return weight
    (rows, inputs), size = weight.shape, scheme.group_size
    groups = torch.arange(0, inputs, size) // weight.group_size if size else slice(None)
    grids = {"scales": weight.scales, "zeros": weight.zeros}
    wide: Any = {n: t.expand(rows, -1)[:, groups] for n, t in grids.items() if t is not None}
    return replace(weight, group_size=size, **wide)


def _read(slots: Sequence[Slot], site: Site | None = None) -> Expert:
    """On the CPU, and as `_kind` describes them."""
    result = {}
    for slot in slots:
        for role, held in slot.read().items():
            weight = held.weight.to("cpu")
            if isinstance(weight, QuantizedWeight) and (kind := _kind(slot, role, site)):
                weight = _with_scales_of(kind.scheme, weight)
            bias, order, scale = (
                None if each is None else each.cpu()
                for each in (held.bias, held.order, held.input_scale)
            )
            result[role] = Projection(weight, bias, order, held.compute, scale)
    return result


class _Published(Reader):
    """The names of the family's published checkpoints, as transformers would write them."""

    def __init__(self, held: Inventory) -> None:
        ties, state = held.stock.all_tied_weights_keys, held.stock.state_dict()
        modules = [held.model.get_submodule(site.path) for site in held.sites]
        shared = [site for site, m in zip(held.sites, modules, strict=True) if modules.count(m) > 1]
        copies = ties.keys() & {key for site in shared for key in site.tensor_keys()}
        state = revert_weight_conversion(held.stock, {k: state[k] for k in state.keys() - copies})
        super().__init__(held.stock, held.sites, Tensors.held(Path("the model"), state), None)
        # Codes cannot pass a converter. Loaders also take such a layer under its own names.
        converted = filter(self.is_converted, held.linears)
        self.unconverted = {each for key in converted for each in self.siblings(key)}

    def siblings(self, key: str) -> list[str]:
        """The keys that are made of the same tensors in a file as `key`, with itself."""
        return self._names.origins[key].keys


class _Writer:
    def __init__(self, model: Any) -> None:
        self.held = held = Inventory(model, "save_pretrained")
        self.names = _Published(held)
        heads = [table.head for table in held.tables.values()]
        self.linears = {key: m for key, m in held.linears.items() if m not in heads}
        # A head that is also the embedding is written once, as the embedding.
        self.linears |= {key: table.head for key, table in list(held.tables.items())[:1]}
        self.dense = {
            key.removesuffix(".weight"): kind
            for key, linear in self.linears.items()
            if (kind := _kind(linear_slot(linear), "weight"))
        }
        kinds = {kind for site in self.names.sites for _, _, kind in self._kinds(site)}
        self.has_float_experts = kinds <= {None}
        scheme = next((kind.scheme for kind in kinds if kind), Scheme("int8", 0, True))
        self.is_uniform = len(kinds) == 1 and all(
            kind and kind.is_plain for kind in (*kinds, *self.dense.values())
        )
        schemes = {path: kind.scheme for path, kind in self.dense.items()}
        if self.is_uniform:
            self.layout = choose_layout(self.names, scheme, schemes)
        else:  # It only gives names.
            self.layout = Layout(self.names, scheme, Stock(held.stock, held.sites), schemes)

    def _kinds(self, site: Site) -> Iterator[tuple[int, str, _Kind | None]]:
        for index in range(site.count):
            for slot in self.held.slots(site, index):
                yield from ((index, role, _kind(slot, role, site)) for role in slot.roles)

    def _stem(self, path: str) -> str:
        return self.names.name(f"{path}.weight").removesuffix(".weight")

    def _reverted(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        own = {key: state.pop(key) for key in self.names.unconverted & state.keys()}
        reverted: dict[str, Tensor] = revert_weight_conversion(self.held.stock, state)
        return reverted | own

    def _floats(self) -> dict[str, Tensor]:
        """All but the experts and the quantized layers, with one of each set of tied tensors."""
        held, ties, state = self.held, self.held.stock.all_tied_weights_keys, {}
        for key in self.names.others.keys() - held.linears.keys() - held.tables.keys():
            if key not in ties or held.plain(key) is not held.plain(ties[key]):
                state[key] = check_tensor(key, held.plain(key)).detach()
        return self._reverted(state)

    def _stock_experts(self, site: Site) -> dict[str, Tensor]:
        state: dict[str, Tensor] = {}
        for index in range(site.count):
            expert = _read(self.held.slots(site, index))
            if not state:
                dtype = self.held.dtype
                shapes = {
                    key: self.held.stock.get_parameter(key).shape for key in site.tensor_keys()
                }
                state = {key: torch.zeros(shape, dtype=dtype) for key, shape in shapes.items()}
            for role, views in site.expert(index, state).items():
                for view, value in (
                    (views.weight, expert[role].weight),
                    (views.bias, expert[role].bias),
                ):
                    if isinstance(view, Tensor) and isinstance(value, Tensor):
                        view.copy_(value)
        return state

    def _expert_matrices(self, site: Site, index: int) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for slot in self.held.slots(site, index):
            for role, projection in _read([slot], site).items():
                kind, weight = _kind(slot, role, site), projection.weight
                parts: Any = kind.encode(projection) if kind else {"weight": weight}
                parts |= {} if projection.bias is None else {"bias": projection.bias}
                stem = self.layout._stem(site, index, role)
                tensors |= {f"{stem}.{suffix}": part for suffix, part in parts.items()}
        return tensors

    def tensors(self) -> Iterator[dict[str, Tensor]]:
        """By name, in groups that belong in one shard."""
        yield from ({name: tensor.cpu()} for name, tensor in sorted(self._floats().items()))
        for path, kind in self.dense.items():
            slot = linear_slot(self.linears[f"{path}.weight"])
            parts = kind.encode(_read([slot])["weight"])
            yield {f"{self._stem(path)}.{suffix}": part for suffix, part in parts.items()}
        stacks: dict[str, Tensor] = {}
        for site in self.names.sites:
            if self.has_float_experts:
                stacks |= self._stock_experts(site)
                if stacks.keys() >= {*self.names.siblings(site.key("down"))}:
                    yield from ({name: each} for name, each in self._reverted(stacks).items())
                    stacks = {}
            elif self.is_uniform:
                experts = (_read(self.held.slots(site, index), site) for index in range(site.count))
                yield from self.layout.tensors(site, experts)
            else:
                yield from (self._expert_matrices(site, index) for index in range(site.count))

    def _by_name(self) -> dict[str, Any]:
        """A config that names each quantized matrix."""
        targets: dict[_Kind | None, list[str]] = defaultdict(list)
        for path, dense_kind in self.dense.items():
            targets[dense_kind] += dict.fromkeys((path, self._stem(path)))
        for site in () if self.has_float_experts else self.names.sites:
            for index, role, kind in self._kinds(site):
                targets[kind].append(self.layout._stem(site, index, role))
        groups = [kind.group(names) for kind, names in targets.items() if kind]
        config = config_of(groups, self.layout._unquantized([]) + targets[None])
        if self.held.tables or not self.has_float_experts:  # See `Layout.config`.
            message = (
                "transformers cannot read this checkpoint, as it takes no quantized embedding, and "
                "experts only in one format, without act-order or static scales; load it with "
                "turnout.from_pretrained"
            )
            config["quantization_config"] = {"config_groups": {message: None}}
        return config

    def config(self) -> Any:
        model = self.held.model
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], self.held.dtype
        for name in ("transformers_weights", "quantization_config", "quantize_tied_head"):
            vars(config).pop(name, None)
        if self.is_uniform:
            config.quantization_config = self.layout.config([])
        elif self.dense or not self.has_float_experts:
            config.quantization_config = self._by_name()
        if self.held.tables:
            config.quantize_tied_head = True
        return config


@torch.no_grad()
def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    *,
    max_shard_size: int | str = "2GB",
    token: object = None,
    **options: Any,
) -> None:
    """Writes all or nothing, and holds one shard at a time."""
    for name, value in options.items():
        if value is not None and value is not _ALWAYS.get(name):
            raise TypeError(
                f"{name} is not an option of a packed model's save_pretrained, which takes "
                "is_main_process and max_shard_size; leave it out"
            )
    writer, shard_bytes = _Writer(model), convert_file_size_to_int(max_shard_size)
    if not is_main_process:
        return
    target = _Folder(Path(save_directory), overwrite=True)
    target.check()
    with target.staged() as folder:
        writer.config().to_json_file(folder / utils.CONFIG_NAME)
        if model.can_generate():
            file = folder / utils.GENERATION_CONFIG_NAME
            model.generation_config.to_json_file(file, keys_to_pop=["compile_config"])
        shards = Shards(folder, shard_bytes)
        for tensors in writer.tensors():
            shards.add(tensors)
        shards.finish()
