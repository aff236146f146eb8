"""Matches a GGUF file's tensors with a transformers model, and undoes what its converter did."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor

from turnout._checkpoint import gguf_config
from turnout._checkpoint.gguf_file import GgufTensors, gguf, part_names
from turnout._checkpoint.projection import Projection, take_rows
from turnout._checkpoint.source import HUB_OPTIONS, gguf_paths
from turnout._model import skeleton
from turnout._model.sites import Expert, Site, find_sites

_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
# Where transformers has renamed a tensor since the gguf package's table was written.
_NAMES = {
    "block_sparse_moe.router.weight": "ffn_gate_inp.weight",
    "mlp.e_score_correction_bias": "exp_probs_b.bias",
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
}


def _tiled_heads(config: Any, rows: int, width: int) -> Tensor:
    """Where the file has each row. Its value heads, which come last, take turns by key head."""
    heads, keys = config.linear_num_value_heads, config.linear_num_key_heads
    numbers, first = torch.arange(rows), rows - heads * width
    tiled = numbers[first:].view(heads // keys, keys, width).transpose(0, 1).flatten()
    return torch.cat((numbers[:first], tiled))


class GgufCheckpoint:
    """Has what the loader and `turnout verify` use of a `Checkpoint`."""

    method_name = "GGUF"

    def __init__(
        self, name: str, file: str | None, types: Sequence[torch.dtype], /, **options: Any
    ) -> None:
        """Without `dtype` the model has the type of a float embedding, and else bfloat16."""
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS & options.keys()}
        self.tensors = tensors = GgufTensors(gguf_paths(name, file, part_names, **hub_options))
        self.folder = self.config_file = tensors.table
        self._architecture = gguf_config.architecture_of(tensors)
        dtype, config = options.pop("dtype", None), options.pop("config", None)
        if config is None:
            fields = gguf_config.config_fields(tensors)
            skeleton.settle_model_type(self.config_file, fields, None)
            config = skeleton.make_config(self.config_file, fields, tensors, options)
        else:
            config = skeleton.given_config(config, options)
        config.name_or_path = name
        stored = tensors.dtype("token_embd.weight")
        self.dtype: torch.dtype = dtype or (stored if stored in types else None) or torch.bfloat16
        self.model = model = skeleton.make_model(self.config_file, config, self.dtype, tensors)
        self.sites, self.tied_sites = find_sites(model), dict[str, str]()
        experts = {key for site in self.sites for key in site.tensor_keys()}
        self.others = {k: tensor for k, tensor in model.state_dict().items() if k not in experts}
        numbers = {text: number for number, text in gguf.MODEL_ARCH_NAMES.items()}
        layers = model.config.num_hidden_layers
        self._table = gguf.get_tensor_name_map(numbers[self._architecture], layers)

    def name(self, key: str) -> str:
        if (found := _LAYER.fullmatch(key)) and found[2] in _NAMES:
            return f"blk.{found[1]}.{_NAMES[found[2]]}"
        return self._table.get_name(key, try_suffixes=(".weight", ".bias")) or key

    def has(self, key: str) -> bool:
        return self.name(key) in self.tensors

    def tied_to(self, key: str) -> str | None:
        source: str = self.model.all_tied_weights_keys.get(key, key)
        return source if self.has(source) else None

    def untied(self) -> list[str]:
        return [key for key in self.others if self.has(key) or not self.tied_to(key)]

    def is_quantized(self, key: str) -> bool:
        return self.tensors.is_quantized(self.name(key))

    def _check_shape(self, name: str, shape: Sequence[int]) -> None:
        """The converter drops some dimensions of size 1."""
        found = self.tensors.value_shape(name)
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            self.tensors.fail(
                name, f"has shape {list(found)}, but the config implies {list(shape)}"
            )

    def _source_rows(self, kind: str, rows: int) -> Tensor | None:
        """Where the file has each of the model's rows, if the converter has moved them."""
        config = self.model.config
        if self._architecture in ("llama", "granitemoe") and kind in ("attn_q", "attn_k"):
            heads = config.num_attention_heads if kind == "attn_q" else config.num_key_value_heads
            return torch.arange(rows).view(heads, -1, 2).mT.flatten()  # It pairs neighbours.
        if self._architecture != "qwen35moe":
            return None
        if kind in ("attn_qkv", "attn_gate", "ssm_conv1d"):
            return _tiled_heads(config, rows, config.linear_value_head_dim)
        is_by_head = kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
        return _tiled_heads(config, rows, 1) if is_by_head else None

    def read_other(self, key: str) -> Tensor | Projection:
        name, like = self.name(key), self.others[key]
        self._check_shape(name, like.shape)
        kind, projection = (
            re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name),
            Projection(self.tensors.weight(name)),
        )
        if isinstance(projection.weight, Tensor) or like.dim() != 2:
            weight = projection.weight
            values = weight if isinstance(weight, Tensor) else weight.dequantize()
            projection = Projection(values.view(like.shape))
        if (rows := self._source_rows(kind, len(like))) is not None:
            projection = take_rows(projection, rows)
        if self._architecture == "qwen35moe":
            projection = self._undo_qwen3_5(kind, projection)
        return projection.weight if isinstance(projection.weight, Tensor) else projection

    def _undo_qwen3_5(self, kind: str, projection: Projection) -> Projection:
        weight, config = projection.weight, self.model.config
        if kind == "ssm_out":
            columns = _tiled_heads(config, weight.shape[1], config.linear_value_head_dim)
            if isinstance(weight, Tensor):
                return Projection(weight[:, columns])
            return replace(projection, order=columns.argsort().int())  # Blocks cannot be cut.
        if kind == "ssm_a":
            return Projection(projection.dequantize().neg().log())
        if kind.endswith("norm") and kind != "ssm_norm":
            return Projection(projection.dequantize() - 1)
        return projection

    def _stack(self, site: Site, role: str) -> tuple[str, slice]:
        """The stem of the tensors that hold a role, and its rows there."""
        layer = f"blk.{site.path.split('.')[2]}"
        if role == "down" or f"{layer}.ffn_gate_up_exps.weight" not in self.tensors:
            return f"{layer}.ffn_{role}_exps", slice(None)
        return f"{layer}.ffn_gate_up_exps", site.rows(role, interleaved=False)

    def _check_stack(self, site: Site, role: str) -> None:
        (stem, rows), (outputs, inputs) = self._stack(site, role), site.shape(role)
        outputs *= 1 if rows == slice(None) else 2
        found, shape = self.tensors.value_shape(f"{stem}.weight"), (site.count, outputs, inputs)
        if found != shape:
            problem = f"has shape {list(found)}, but the config implies {list(shape)}"
            self.tensors.fail(f"{stem}.weight", problem)
        if site.has_bias:
            self.tensors.check_shape(f"{stem}.bias", [shape[:2]])

    def read_expert(self, site: Site, index: int) -> Expert:
        expert = {}
        for role in site.roles:
            self._check_stack(site, role)
            stem, rows = self._stack(site, role)
            whole = Projection(self.tensors.weight(f"{stem}.weight", index))
            if site.has_bias:
                whole.bias = self.tensors.read(f"{stem}.bias", types=[torch.float32], index=index)
            expert[role] = whole if rows == slice(None) else take_rows(whole, rows)
        return expert

    def fail_expert(self, site: Site, index: int, role: str, problem: str) -> NoReturn:
        self.tensors.fail(f"{self._stack(site, role)[0]}.weight", problem)

    def _refuse_surplus(self, names: Iterable[str]) -> None:
        """Layers for speculative decoding follow the model's own."""
        first = self.model.config.num_hidden_layers
        drafts = self.tensors.metadata.get(f"{self._architecture}.nextn_predict_layers", 0)
        for name in sorted(names):
            layer = re.match(r"blk\.(\d{1,9})\.", name)
            if not (layer and first <= int(layer[1]) < first + drafts):
                self.tensors.fail(
                    name,
                    f"has no place in transformers' {self.model.config.model_type}; ignoring it "
                    "could give wrong results, so use the model's checkpoint for transformers",
                )

    def check_sizes(self) -> None:
        """Raises if the header contradicts the config. No weight is read."""
        names = [self.name(key) for key in self.untied()]
        for name, key in zip(names, self.untied(), strict=True):
            self._check_shape(name, self.others[key].shape)
        for site in self.sites:
            for role in site.roles:
                self._check_stack(site, role)
                names.append(f"{self._stack(site, role)[0]}.weight")
        self._refuse_surplus({n for n in self.tensors.names if n.endswith(".weight")} - set(names))

    def check_all_used(self) -> None:
        self._refuse_surplus(self.tensors.unread)

    def generation_config(self) -> Any:
        """llama.cpp also stops at the tokens that end a turn or a message."""
        settings = transformers.GenerationConfig.from_model_config(self.model.config)
        keys = (f"tokenizer.ggml.{kind}_token_id" for kind in ("eos", "eot", "eom"))
        ends = [end for end in map(self.tensors.metadata.get, keys) if type(end) is int]
        settings.eos_token_id = list(dict.fromkeys(ends)) or None
        return settings
