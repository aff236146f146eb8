"""How quantized layers lie in the files, chosen so that transformers reads them or raises."""

import copy
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from turnout._checkpoint.encode import Scheme, config_of
from turnout._checkpoint.projection import BLOCK, Projection
from turnout._model.sites import ROLE_NAMES, Expert, Site
from turnout._weights.quantized import QuantizedWeight


class Source(Protocol):
    """The model that is written, with the names that its tensors have in files."""

    @property
    def model(self) -> Any: ...
    @property
    def sites(self) -> list[Site]: ...
    @property
    def others(self) -> dict[str, Tensor]: ...
    def name(self, key: str) -> str: ...
    def expert_key(self, site: Site, index: int, role: str) -> str | None: ...


class Place(Enum):
    LINEAR = auto()  # A module of its own, for which compressed-tensors decodes any format.
    STACK = auto()  # One slice of the layer's tensor, for which transformers decodes some.
    NOWHERE = auto()  # It is skipped, and the layer keeps its random initial weights.


class Stock:
    """Asks transformers where it would put an expert's matrix that a file holds by itself."""

    def __init__(self, model: Any, sites: list[Site]) -> None:
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._prefix, self._tensors = model.base_model_prefix, model.state_dict()
        for site in sites:
            patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(site.kind)
            if patch and "compressed-tensors" in patch["quantization_methods"]:
                with torch.device("meta"):
                    module = patch["module_name"](model.config.get_text_config())
                self._tensors |= module.state_dict(prefix=f"{site.path}.")

    def place(self, name: str) -> Place:
        """`name` is a float tensor's, in a file."""
        key, converter = rename_source_key(
            name, self._renamings, self._converters, self._prefix, self._tensors
        )
        if key not in self._tensors:
            return Place.NOWHERE
        if converter is not None:
            return Place.STACK
        return Place.LINEAR if self._tensors[key].dim() < 3 else Place.NOWHERE


def _needs_plain_weights(model: Any, site: Site) -> bool:
    """Whether loading fails on experts that are linear layers with `weight_packed` for `weight`."""
    linears = [name for name, m in site.module.named_modules() if isinstance(m, nn.Linear)]
    if not linears:
        return False
    expert = copy.deepcopy(site.module.get_submodule(linears[0].rpartition(".")[0]))
    for module in expert.modules():
        if isinstance(module, nn.Linear):
            del module.weight
    try:
        model._init_weights(expert)  # transformers calls it for loaded modules too.
    except AttributeError:
        return True
    return False


_NUMBERED = re.compile(r"\d\.")
_ONLY_MXFP4 = "vLLM and transformers read gpt-oss only from --format mxfp4"


def _is_gpt_oss(source: Source) -> bool:
    """vLLM and transformers read the `mxfp4` method only for this class of experts."""
    return all(site.kind == "GptOssExperts" for site in source.sites)


def _weight(projection: Projection) -> QuantizedWeight:
    assert isinstance(projection.weight, QuantizedWeight)
    return projection.weight


class Layout:
    """compressed-tensors, with one matrix for each expert and projection."""

    name = "compressed-tensors"

    def __init__(
        self, source: Source, scheme: Scheme, stock: Stock, dense: Mapping[str, Scheme]
    ) -> None:
        """`scheme` is the experts'. `dense` has the other quantized modules, by their paths."""
        self.source, self.scheme, self._stock, self.dense = source, scheme, stock, dense
        self._leaves = {
            (site.path, role): self._choose_leaf(site, role)
            for site in source.sites
            for role in site.roles
        }

    def _choose_leaf(self, site: Site, role: str) -> str:
        """The name that a matrix cut from a stack needs, for transformers to stack it again."""
        places = {
            leaf: self._stock.place(f"{site.path}.0.{leaf}.weight") for leaf in ROLE_NAMES[role]
        }
        return next((leaf for leaf in places if places[leaf] != Place.NOWHERE), ROLE_NAMES[role][0])

    def _stem(self, site: Site, index: int, role: str) -> str:
        if key := self.source.expert_key(site, index, role):
            return self.source.name(key).removesuffix(".weight")
        return f"{site.path}.{index}.{self._leaves[site.path, role]}"

    def places(self) -> set[Place]:
        return {
            self._stock.place(f"{self._stem(site, 0, role)}.{suffix}")
            for site in self.source.sites
            for role in site.roles
            for suffix in ("weight", "bias")[: 1 + site.has_bias]
        }

    def obstacle(self) -> str | None:
        """Why transformers cannot read the output, if it cannot."""
        places, scheme, model = self.places(), self.scheme, self.source.model
        if self._embeddings():
            return "it does not take quantized embeddings"
        if Place.NOWHERE in places:
            return f"it has no rule for such experts in {model.config.model_type}"
        is_packed = "pack" in scheme.file_format
        if is_packed and _needs_plain_weights(model, self.source.sites[0]):
            return f"its {model.config.model_type} does not take experts in 4 bits"
        widths, is_block = _widths(self.source), scheme.format == "fp8_block"
        is_ragged = any(width % BLOCK for width in widths)
        if is_block and (max(widths) > BLOCK if Place.STACK in places else is_ragged):
            return f"it decodes experts in fp8_block only if {BLOCK} divides their widths"
        if Place.STACK not in places:
            return None
        if scheme.format in ("int8", "nvfp4"):
            return f"it does not decode experts in {scheme.format}"
        if not scheme.symmetric:
            return "it does not decode experts with zero points"
        return None

    def readers(self) -> str:
        """Tells the user which programs can load the output."""
        engines = f"an engine such as vLLM if it reads this family in {self.name}"
        if not (obstacle := self.obstacle()):
            return f"Load it with turnout.from_pretrained, stock transformers, or {engines}."
        refusal = f"Stock transformers will refuse it, as {obstacle}"
        if self._embeddings():
            return f"Load it with turnout.from_pretrained. {refusal}, and so may vLLM."
        if _is_gpt_oss(self.source):
            return f"Load it with turnout.from_pretrained. {refusal}: {_ONLY_MXFP4}."
        return f"Load it with turnout.from_pretrained, or {engines}. {refusal}."

    def _encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return self.scheme.encode(weight)

    def tensors(self, site: Site, experts: Iterable[Expert]) -> Iterator[dict[str, Tensor]]:
        """By name, in groups that belong in one shard."""
        for index, expert in enumerate(experts):
            group: dict[str, Tensor] = {}
            for role, projection in expert.items():
                parts, stem = self._encode(_weight(projection)), self._stem(site, index, role)
                parts |= {} if projection.bias is None else {"bias": projection.bias}
                group |= {f"{stem}.{suffix}": tensor for suffix, tensor in parts.items()}
            yield group

    def dense_tensors(self, path: str, weight: QuantizedWeight) -> dict[str, Tensor]:
        """By name. A bias is not among them."""
        stem = self._dense_stem(path)
        return {f"{stem}.{end}": part for end, part in self.dense[path].encode(weight).items()}

    def _dense_stem(self, path: str) -> str:
        return self.source.name(f"{path}.weight").removesuffix(".weight")

    def _embeddings(self) -> list[str]:
        module_at = self.source.model.get_submodule
        return [path for path in self.dense if isinstance(module_at(path), nn.Embedding)]

    def _unquantized(self, extras: list[str]) -> list[str]:
        """Linear layers and routers, as both the model and the file name them."""
        source = self.source
        keys = [
            key
            for key, like in source.others.items()
            if like.dim() == 2
            and key.rpartition(".")[0] not in self.dense
            and not isinstance(source.model.get_submodule(key.rpartition(".")[0]), nn.Embedding)
        ]
        names = (*keys, *map(source.name, keys), *extras)
        return sorted({name.rpartition(".")[0] for name in names})

    def _experts_module(self) -> str:
        """A pattern for the start of any expert's name."""
        leaves = {"experts", *(site.path.rpartition(".")[2] for site in self.source.sites)}
        return rf"(.*\.)?({'|'.join(map(re.escape, sorted(leaves)))})"

    def _outside_experts(self) -> str:
        """A pattern for all other modules.

        They have other names, and there are other heads, when a model is loaded through another
        class, such as a multimodal model's text part. No list of names covers those.
        """
        return rf"(?!{self._experts_module()}(\.|$)).+"

    def _mixed_config(self, unquantized: list[str]) -> dict[str, Any]:
        """Patterns and classes stand for lists of names, which differ from reader to reader."""
        leaves = "|".join(leaf for names in ROLE_NAMES.values() for leaf in names)
        groups = [self.scheme.group([rf"re:{self._experts_module()}\.(.*[._])?\d+\.({leaves})$"])]
        # In vLLM a head is no "Linear", and it moves where a model has several parts.
        head, module_at = self.source.model.get_output_embeddings(), self.source.model.get_submodule
        heads = [path for path in self.dense if module_at(path) is head]
        named = {*heads, *self._embeddings()}
        for rank, (scheme, _) in enumerate(Counter(self.dense.values()).most_common()):
            paths = [p for p, own in self.dense.items() if own == scheme and (rank or p in named)]
            names = sorted({*paths, *map(self._dense_stem, paths)})
            names += [r"re:.*\.lm_head$"] * any(path in heads for path in paths)
            groups.append(scheme.group(names if rank else ["Linear", *names]))

        def ending(name: str) -> str:
            return ".".join(name.split(".")[-2:])

        taken = {ending(name) for path in self.dense for name in (path, self._dense_stem(path))}
        endings = {ending(name) for name in unquantized if not _NUMBERED.search(ending(name))}
        patterns = [rf"re:(.*\.)?{re.escape(each)}$" for each in sorted(endings - taken)]
        return config_of(groups, unquantized + patterns)

    def config(self, extras: list[str]) -> dict[str, Any]:
        """`extras` are the matrices that were copied though the model has no place for them."""
        unquantized = self._unquantized(extras)
        if self.dense:
            config = self._mixed_config(unquantized)
        else:
            config = self.scheme.config([*unquantized, f"re:{self._outside_experts()}"])
        if obstacle := self.obstacle():
            # transformers, alone among readers, takes a nested config in place of the outer one.
            # It rejects this one before it reads a tensor, and its error quotes the group's name.
            message = (
                f"transformers cannot read this checkpoint, as {obstacle}; load it with "
                "turnout.from_pretrained"
            )
            config["quantization_config"] = {"config_groups": {message: None}}
        if _is_gpt_oss(self.source):
            # vLLM would skip these experts in silence. It refuses a layer whose projections are in
            # groups that differ, even if only in a note.
            group = config["config_groups"]["group_0"]
            odd = group | {
                "targets": [r"re:.*\.experts\.\d+\.gate_proj$"],
                "weights": group["weights"] | {"observer_kwargs": {"note": _ONLY_MXFP4}},
            }
            config["config_groups"] = {"gate": odd} | config["config_groups"]
        return config


class BlockFp8Layout(Layout):
    """DeepSeek's layout. From compressed-tensors, transformers reads only one-block experts."""

    name = "fp8"

    def obstacle(self) -> None:
        return None

    def _encode(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {"weight": weight.codes, "weight_scale_inv": weight.scales}

    def config(self, extras: list[str]) -> dict[str, Any]:
        unquantized = self._unquantized(extras)
        # transformers would also skip all that is within a module that it is told to skip.
        paths = [p for site in self.source.sites for p in (site.path, self._stem(site, 0, "down"))]
        outer = {path[: dot.start()] for path in paths for dot in re.finditer(r"\.", path)}
        return {
            "quant_method": self.name,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": [
                *(name for name in unquantized if name not in outer),
                f"{self._outside_experts()}$",
            ],
        }


class Mxfp4Layout(Layout):
    """gpt-oss's own layout, which stacks each layer's experts."""

    name = "mxfp4"

    def obstacle(self) -> None:
        return None

    def tensors(self, site: Site, experts: Iterable[Expert]) -> Iterator[dict[str, Tensor]]:
        stacks: dict[str, Tensor] = {}
        for index, expert in enumerate(experts):
            for role, projection in expert.items():
                weight, parameter = _weight(projection), site.parameter(role)
                rows = len(weight.codes) * sum(site.parameter(r) == parameter for r in site.roles)
                parts = {"blocks": weight.codes.unflatten(1, (-1, 16)), "scales": weight.scales}
                parts |= {} if projection.bias is None else {"bias": projection.bias}
                for suffix, part in parts.items():
                    if (name := f"{site.path}.{parameter}_{suffix}") not in stacks:
                        shape = site.count, rows, *part.shape[1:]
                        stacks[name] = torch.empty(shape, dtype=part.dtype)
                    stacks[name][index, site.rows(role)] = part
        yield stacks

    def config(self, extras: list[str]) -> dict[str, Any]:
        return {"quant_method": self.name, "modules_to_not_convert": self._unquantized(extras)}


def _widths(source: Source) -> set[int]:
    return {width for site in source.sites for width in (site.hidden, site.inner)}


def choose_layout(
    source: Source, scheme: Scheme, dense: Mapping[str, Scheme] | None = None
) -> Layout:
    """compressed-tensors, unless transformers reads only another."""
    arguments = source, scheme, Stock(source.model, source.sites), dense or {}
    layout = Layout(*arguments)
    if dense:  # The others have one format for the whole model.
        return layout
    if scheme.format == "mxfp4" and _is_gpt_oss(source):
        return Mxfp4Layout(*arguments)
    # transformers 5.17 takes the size of the fp8 method's blocks from the ratio of two shapes.
    has_blocks = scheme.format == "fp8_block" and not any(w % BLOCK for w in _widths(source))
    if has_blocks and layout.obstacle() and layout.places() == {Place.STACK}:
        return BlockFp8Layout(*arguments)
    return layout
