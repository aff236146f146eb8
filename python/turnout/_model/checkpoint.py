"""Matches a checkpoint's tensors with the model that it describes, and reads its weights."""

import copy
import math
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.modeling_utils import _get_dtype

from turnout._base.arguments import FLOAT_TYPES
from turnout._checkpoint import CheckpointError, methods, reason
from turnout._checkpoint.files import Tensors
from turnout._checkpoint.projection import Projection, Stored, join_rows, take_rows
from turnout._checkpoint.source import HUB_OPTIONS, Source
from turnout._model import skeleton
from turnout._model.names import Names, Origin, float_name
from turnout._model.sites import ROLE_NAMES, Expert, Site, find_sites, foreign_experts
from turnout._model.stacks import Place, Places

_NOT_NEEDED = (
    r"rotary_emb\.inv_freq$|(^|\.)position_ids$",  # Tables that models now compute.
    # For an 8-bit cache or attention, which stay in 16 bits here.
    r"\.(k|v|q|kv|prob|prob_output|kv_cache)_(scale|zero_point)$|[kv]_proj\.[kv]_bias$",
    r"(^|\.)mtp(_\w+)?\.",  # For speculative decoding.
)
# These count such layers where they follow the model's own.
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "num_mtp_layers")
_LAYER = re.compile(r"(?:^|\.)layers\.(\d{1,9})\.")
# Converters that are made of these, along dimension 0, only choose among a matrix's outputs.
_MOVING_ROWS = ("Chunk", "Split", "Concatenate", "Interleave", "PermuteForRope")


class _Fits(Exception):
    """Ends the reading of a projection whose first matrix has the right shape."""


class _Headers(Tensors):
    """For checking shapes: reading anything larger than a scale or a shape raises `_Fits`."""

    def __init__(self, tensors: Tensors) -> None:
        vars(self).update(vars(tensors), unread=set())

    def read(self, name: str, shapes: Sequence[Sequence[int]] = (), *rest: Any, **_: Any) -> Tensor:
        self.check_shape(name, shapes)
        if math.prod(self.shape(name)) > 2 and ".quant_state." not in name:
            raise _Fits
        return super().read(name, shapes, *rest)


class Reader:
    """Reads any weight of a stock model, checked, by its name in the model."""

    def __init__(
        self, model: Any, sites: list[Site], tensors: Tensors, method: methods.Method | None
    ) -> None:
        self.model, self.tensors, self.method = model, tensors, method
        state = model.state_dict()
        self._names = Names(model, state, tensors.names)
        self._places = Places(self._names, sites, ROLE_NAMES)
        self._flipped: dict[str, bool] = {}  # By a site's path.
        self._converted: dict[str, Tensor | Projection] = {}  # Results that wait to be read.
        for site in sites:
            for key in site.tensor_keys():
                del state[key]
        # The paths of experts that are tied to others, and not in the file, with those others'.
        self.tied_sites: dict[str, str] = {}
        by_key = {site.key("down"): site for site in sites}
        for site in sites:
            source = by_key.get(model.all_tied_weights_keys.get(site.key("down")))
            name = self._places.of(site, "down").name_of(0)
            if source and not self._is_stored(name):
                self.tied_sites[site.path] = source.path
        self.sites = [site for site in sites if site.path not in self.tied_sites]
        self.others: dict[str, Tensor] = state  # All but the routed experts, on the meta device.

    def has(self, key: str) -> bool:
        return key in self._names.origins

    def name(self, key: str) -> str:
        """The name under which the file has the model's tensor `key`, if it has it as it is."""
        return self.sources(key)[0] if not self.is_converted(key) else key

    def is_converted(self, key: str) -> bool:
        """Whether the file holds it in another form, such as fused with others or transposed."""
        return self.has(key) and self._names.origins[key].converter is not None

    def sources(self, key: str) -> list[str]:
        """The names of all the tensors in the file that it is made of."""
        return self._names.origins[key].names if self.has(key) else [key]

    def tied_to(self, key: str) -> str | None:
        """A tensor in the file that the model shares with `key`."""
        ties = self.model.all_tied_weights_keys
        source = ties.get(key, key)
        group = [source, *(target for target in ties if ties[target] == source)]
        return next((other for other in group if self.has(other)), None)

    def untied(self) -> list[str]:
        """The keys of `others` that the files must hold, since no tied tensor stands for them."""
        return [key for key in self.others if self.has(key) or not self.tied_to(key)]

    def _stored(self, name: str, shape: Sequence[int] = (0, 0), **layout: Any) -> Stored:
        stem = name.removesuffix(".weight")
        return Stored(self.tensors, stem, shape[0], shape[1], bare=stem == name, **layout)

    def _is_quantized(self, name: str, dimensions: int) -> bool:
        """Beside a parameter that is a float, a name that ends in _scale is the model's own."""
        stored = self._stored(name)
        if stored.bare and (dimensions < 2 or stored.dtype("weight") in FLOAT_TYPES):
            return False
        return methods.is_quantized(stored)

    def _is_stored(self, name: str) -> bool:
        return name in self.tensors or methods.is_quantized(self._stored(name))

    def is_quantized(self, key: str) -> bool:
        return any(self._is_quantized(name, self.others[key].dim()) for name in self.sources(key))

    def _source_shapes(self, origin: Origin) -> list[tuple[int, int]]:
        """Of a converter's quantized matrices, whose packed tensors do not all show it."""
        likes, count = [self.others[key] for key in origin.keys], len(origin.names)
        total, inputs = sum(map(len, likes)), likes[0].shape[-1]
        shapes = []
        for stored in map(self._stored, origin.names):
            name = stored.name(stored.first("weight", "weight_packed", "qweight"))
            shapes.append((*self.tensors.shape(name), 0, 0)[:2])
        if sum(rows for rows, _ in shapes) == total:
            return [(rows, inputs) for rows, _ in shapes]
        if self._moves_rows(origin):
            return [(total // count, inputs)] * count
        return [(rows, columns) for rows, columns in shapes]

    @staticmethod
    def _moves_rows(origin: Origin) -> bool:
        steps = origin.steps()
        return all(kind in _MOVING_ROWS and not getattr(step, "dim", 0) for kind, step in steps)

    def _run(self, origin: Origin, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        try:
            return origin.convert(self.model, tensors)
        except Exception as error:  # Each operation fails in its own way on a wrong shape.
            problem = f"cannot be converted to {origin.keys[0]} ({reason(error)})"
            self.tensors.fail(origin.names[0], f"{problem}; correct the config")

    def _convert_quantized(self, origin: Origin) -> dict[str, Tensor | Projection]:
        """The converter runs on the numbers of the rows, so that their codes can be kept."""
        pairs = zip(origin.names, self._source_shapes(origin), strict=True)
        parts = {name: self._read_projection(self._stored(name, shape)) for name, shape in pairs}
        if not self._moves_rows(origin):
            return {**self._run(origin, {name: part.dequantize() for name, part in parts.items()})}
        sizes, joined = (
            [part.weight.shape[0] for part in parts.values()],
            join_rows([*parts.values()]),
        )
        numbers = dict(zip(parts, torch.arange(sum(sizes))[:, None].split(sizes), strict=True))
        results = self._run(origin, numbers)
        return {key: take_rows(joined, rows.flatten()) for key, rows in results.items()}

    def _read_converted(self, key: str, shape: Sequence[int]) -> Tensor | Projection:
        origin = self._names.origins[key]
        if key not in self._converted:
            layer = key.rpartition(".")[0]  # Its other stack is needed for the same experts.
            kept = {k: v for k, v in self._converted.items() if k.rpartition(".")[0] == layer}
            self._converted = kept
            if key in self.others and len(shape) == 2 and self.is_quantized(key):
                self._converted |= self._convert_quantized(origin)
            else:
                tensors = {name: self.tensors.read(name) for name in origin.names}
                self._converted |= self._run(origin, tensors)
        value = self._converted[key]
        value = (
            value.weight
            if isinstance(value, Projection) and isinstance(value.weight, Tensor)
            else value
        )
        found = (value if isinstance(value, Tensor) else value.weight).shape
        if found != tuple(shape):
            problem = f"gives {key} the shape {list(found)}, but the config implies {list(shape)}"
            self.tensors.fail(origin.names[0], problem)
        if isinstance(value, Tensor) and value.dtype not in FLOAT_TYPES:
            problem = f"has type {value.dtype}, but Turnout converts only floats to {key}"
            self.tensors.fail(
                origin.names[0], f"{problem}; use a checkpoint that has it in 16 bits"
            )
        return value

    def _read_projection(self, stored: Stored) -> Projection:
        return methods.read_projection(self.method, stored)

    def read_other(self, key: str) -> Tensor | Projection:
        """A tensor that is not a routed expert's: as it is, or a projection if it is quantized."""
        like, name = self.others[key], self.name(key)
        if self.is_converted(key):
            value = self._read_converted(key, like.shape)
            del self._converted[key]
            return value
        is_quantized = like.is_floating_point() and self.is_quantized(key)
        if like.dim() == 3 and is_quantized:  # A stack that the model multiplies by itself.
            stored = self._stored(name, like.shape[1:], experts=len(like))
            matrices = (replace(stored, expert=index) for index in range(len(like)))
            return torch.stack([self._read_projection(each).dequantize() for each in matrices])
        if (
            like.dim() == 2
            and like.is_floating_point()
            and (is_quantized or name.endswith(".weight"))
        ):
            stored = self._stored(name, like.shape)
            projection = self._read_projection(stored)
            if is_quantized and f"{key.removesuffix('weight')}bias" not in self.others:
                self._skip_zero_bias(stored)
            return projection.weight if isinstance(projection.weight, Tensor) else projection
        integers = (torch.int64, torch.int32, like.dtype)
        return self.tensors.read(
            name, [like.shape], FLOAT_TYPES if like.is_floating_point() else integers
        )

    def _skip_zero_bias(self, stored: Stored) -> None:
        """AutoGPTQ stores a bias of zeros even for a layer that has none."""
        if stored.has("bias") and stored.read("bias", FLOAT_TYPES, (stored.outputs,)).any():
            stored.fail("bias", "is not zero, but the config gives this layer no bias")

    def expert_key(self, site: Site, index: int, role: str) -> str | None:
        """The matrix's name in the file. None where that stacks or fuses it with others."""
        place = self._places.of(site, role)
        is_alone = place.first is not None and len(place.roles) == 1 and not place.transposed
        return place.name_of(index) if is_alone else None

    def has_expert(self, site: Site, index: int, role: str) -> bool:
        return self._is_stored(self._places.of(site, role).name_of(index))

    def read_biases(self, site: Site, index: int, role: str) -> Tensor | None:
        """A role's, if the file has it, with or without the weight."""
        key = site.bias_key(role, index)
        if site.is_stacked and self.has(key):
            shape = site.count, len(site.roles_with(role)) * site.shape(role)[0]
            return self.tensors.read(self.name(key), [shape], FLOAT_TYPES, index)[site.rows(role)]
        place = self._places.of(site, role)
        stored = self._stored_expert(site, place, index, False)
        name = self.name(key) if self.has(key) else stored.name("bias")
        if name not in self.tensors:
            return None
        bias = self.tensors.read(name, [(stored.outputs,)], FLOAT_TYPES)
        return bias if len(place.roles) == 1 else bias[site.rows(role, place.interleaved)]

    def fail_expert(self, site: Site, index: int, role: str, problem: str) -> NoReturn:
        self.tensors.fail(self._places.of(site, role).name_of(index), problem)

    def _stored_expert(self, site: Site, place: Place, index: int, flipped: bool) -> Stored:
        outputs, inputs = site.shape(place.roles[0])
        stored = self._stored(place.name_of(index), (outputs * len(place.roles), inputs))
        if place.first is not None:
            return replace(stored, transposed=place.transposed)
        transposed = place.transposed != (flipped and self._may_flip(place))
        # gpt-oss's blocks always have the outputs first, though its floats do not.
        transposed &= not stored.name("weight_packed").endswith("_blocks")
        count = site.count + site.identities * ("down" not in place.roles)
        return replace(stored, experts=count, expert=index, transposed=transposed)

    def _may_flip(self, place: Place) -> bool:
        """Quantizers differ in whether they keep a stack's orientation."""
        return place.first is None and (place.either_way or self._is_quantized(place.name, 3))

    def _is_flipped(self, site: Site) -> bool:
        """Decided for the whole layer, since a square matrix fits either way."""

        def fits(flipped: bool) -> bool:
            for place in places:
                stored = self._stored_expert(site, place, 0, flipped)
                try:
                    self._read_projection(replace(stored, tensors=_Headers(self.tensors)))
                except CheckpointError:
                    return False
                except _Fits:
                    pass
            return True

        if site.path not in self._flipped:
            places = [p for role in site.roles if self._may_flip(p := self._places.of(site, role))]
            self._flipped[site.path] = not fits(False) and fits(True)
        return self._flipped[site.path]

    def _read_place(self, site: Site, place: Place, index: int, with_bias: bool) -> Projection:
        role = place.roles[0]
        stored = self._stored_expert(site, place, index, self._is_flipped(site))
        if place.origin is None:
            projection = self._read_projection(stored)
        else:
            matrix = (stored.outputs, stored.inputs)[:: -1 if place.transposed else 1]
            stack = self._read_converted(site.key(role), (site.count, *matrix))
            assert isinstance(stack, Tensor)
            projection = Projection(stack[index].T if place.transposed else stack[index])
        if not site.has_bias:
            self._skip_zero_bias(stored)
        elif with_bias:
            projection.bias = stored.read("bias", FLOAT_TYPES, (stored.outputs,))
        return projection

    def read_expert(self, site: Site, index: int) -> Expert:
        expert: Expert = {}
        for role in site.roles:
            if role not in expert:
                expert |= self.read_roles(site, index, role)
        return {role: expert[role] for role in site.roles}

    def read_roles(self, site: Site, index: int, role: str, with_bias: bool = True) -> Expert:
        """A role's projection, and that of any other role that shares its matrix in the file."""
        place = self._places.of(site, role)
        whole = self._read_place(site, place, index, with_bias)
        if len(place.roles) == 1:
            return {role: whole}
        return {each: take_rows(whole, site.rows(each, place.interleaved)) for each in place.roles}

    def needed(self, names: Iterable[str]) -> list[str]:
        """Without the tensors that cannot change this model's results."""
        patterns = [*_NOT_NEEDED, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        expected = re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
        unused = {
            self._places.of(site, role).name_of(site.count + index)
            for site in self.sites
            for index in range(site.identities)
            for role in site.roles
            if self.expert_key(site, 0, role)
        }
        names = [n for n in names if not expected.search(n) and float_name(n) not in unused]
        config = self.model.config.get_text_config()
        counts = [getattr(config, field, None) for field in _DRAFT_COUNTS]
        if extra_layers := max((count for count in counts if type(count) is int), default=0):
            drafts = range(config.num_hidden_layers, config.num_hidden_layers + extra_layers)
            names = [n for n in names if not any(int(i) in drafts for i in _LAYER.findall(n))]
        return sorted(names)


class Checkpoint(Reader):
    """A folder or a model on the Hub, with the skeleton of the model that it describes."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        types: Sequence[torch.dtype] = FLOAT_TYPES,
        /,
        **options: Any,
    ) -> None:
        """`options` are those of transformers that choose the files, the type and the config.

        Without `dtype` the model has the type that transformers would give it if that is among
        `types`, and else bfloat16.
        """
        own = {*HUB_OPTIONS, "beside_adapter"} & options.keys()
        source = Source(name, **{key: options.pop(key) for key in own})
        dtype, config, named, variant, use_safetensors = (
            options.pop(key, None)
            for key in ("dtype", "config", "transformers_weights", "variant", "use_safetensors")
        )
        self.folder, self.config_file = source.folder, source.folder / "config.json"
        fields: dict[str, Any] = {}
        if config is None and not self.config_file.exists():
            source.name_other_formats()
        if config is None or self.config_file.exists():
            self.config_file, fields = skeleton.read_config(self.folder)
        quantization = skeleton.take_quantization(fields)
        if config is None:
            skeleton.settle_model_type(self.config_file, fields, options.get("model_type"))
        else:
            config = skeleton.given_config(config, options)
            fields = config.to_dict()
            quantization = skeleton.take_quantization(fields) or quantization
        self.method_name, method = methods.find_method(self.folder, quantization)
        named = named or fields.get("transformers_weights")
        self.tensors = tensors = source.tensors(named, variant, use_safetensors)

        try:
            if config is None:
                config = skeleton.make_config(self.config_file, fields, tensors, options)
            config.name_or_path = str(name)
            self.dtype: torch.dtype = dtype or self._stock_type(config)
            if dtype is None and self.dtype not in types:
                self.dtype = torch.bfloat16
            model = skeleton.make_model(self.config_file, config, self.dtype, tensors)
        except CheckpointError:
            tensors.refuse_absent(
                tensors.absent
            )  # With shards missing, any config seems too large.
            raise
        super().__init__(model, self._find_sites(model), tensors, method)
        dropped = self._drop_absent_towers()
        absent = self.needed(tensors.absent)
        tensors.refuse_absent(n for n in absent if not self._names.renamed(n).startswith(dropped))

    def _stock_type(self, config: Any) -> Any:
        types = () if config.dtype else dict.fromkeys(self.tensors.first_types())
        samples = {str(dtype): torch.empty(0, dtype=dtype) for dtype in types}
        try:
            return _get_dtype("auto", None, config, self.tensors.metadata, samples, True)[1]
        except (AttributeError, TypeError) as error:
            raise CheckpointError(f"{self.tensors.table} names no type: {error}") from error

    def _find_sites(self, model: Any) -> list[Site]:
        sites = find_sites(model)
        if any(0 in (site.count, site.hidden, site.inner) for site in sites):
            raise CheckpointError(f"{self.config_file} describes experts of size zero; correct it")
        if not sites and (kind := foreign_experts(model)):
            raise CheckpointError(
                f"{self.config_file}: {model.config.model_type} cannot run on Turnout, since the "
                f"experts of {kind} are not in a form that its layer computes; load the "
                "model in transformers, or try a newer release of that"
            )
        return sites

    def _drop_absent_towers(self) -> tuple[str, ...]:
        """A multimodal model may come without its encoders. Returns the start of their keys."""
        keys = [*self._names.origins, *self._names.strays]
        absent = [
            path
            for path in skeleton.towers(self.model)
            if self.model.get_submodule(path).state_dict()
            and not any(key.startswith(f"{path}.") for key in keys)
        ]
        if not any(hasattr(self.model.get_submodule(path), "config") for path in absent):
            return ()  # Only a projector is missing, which is damage.
        for path in absent:
            self.model.set_submodule(path, skeleton.AbsentTower(path))
        starts = tuple(f"{path}." for path in absent)
        self.others = {key: t for key, t in self.others.items() if not key.startswith(starts)}
        self.sites = [site for site in self.sites if not site.path.startswith(starts)]
        return starts

    def generation_config(self) -> Any:
        return skeleton.generation_config(self.config_file)

    def _refuse_surplus(self, names: Iterable[str]) -> None:
        if names := self.needed(names):
            more = f" (nor have {len(names) - 1} more)" if len(names) > 1 else ""
            self.tensors.fail(
                names[0],
                f"has no place in the model that config.json describes{more}; ignoring it could "
                "give wrong results, so correct the config or remove the tensor",
            )

    def check_all_used(self) -> None:
        """Call after reading all of the model."""
        self._refuse_surplus(self.tensors.unread)

    def check_sizes(self) -> None:
        """Raises if the files' headers contradict the config. No weight is read."""
        dry = copy.copy(self)
        dry.tensors, dry._converted = _Headers(self.tensors), {}
        for key in self.untied():
            with suppress(_Fits):
                dry.read_other(key)
        placed = set[str]()
        for site in self.sites:
            for role in site.roles:
                for index in (0, site.count - 1):
                    with suppress(_Fits):
                        dry.read_roles(site, index, role)
                placed.update(map(self._places.of(site, role).name_of, range(site.count)))
        placeless = {name for name in self._names.strays.values() if name.endswith(".weight")}
        placeless -= placed
        self._refuse_surplus(
            n for n in self.tensors.names if placeless and float_name(n) in placeless
        )
