"""The layers, models, formats and routings that the benchmark knows by name, and a result."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace

import torch

from turnout._base.devices import has_fp8
from turnout._bench.spec import LayerSpec, Routing, Shape
from turnout._weights.quantized import quantized_formats

# Shapes alone. Timed from logits, every gated one runs SwiGLU, and every other one ReLU.
MODELS = {
    "qwen3-30b-a3b": Shape(128, 8, 2048, 768),
    "mixtral-8x7b": Shape(8, 2, 4096, 14336),
    "deepseek-v3-tp8": Shape(256, 8, 7168, 256),
    "gpt-oss-20b": Shape(32, 4, 2880, 2880),
    "deepseek-v2": Shape(160, 6, 5120, 1536),
    "deepseek-v2-lite": Shape(64, 6, 2048, 1408),
    "deepseek-v3": Shape(256, 8, 7168, 2048),
    "deepseek-v4-flash": Shape(256, 6, 4096, 2048),
    "deepseek-v4-pro": Shape(384, 6, 7168, 3072),
    "ernie-4.5-21b": Shape(64, 6, 2560, 1536),
    "gemma-4-26b-a4b": Shape(128, 8, 2816, 704),
    "glm-4.5": Shape(160, 8, 5120, 1536),
    "glm-4.5-air": Shape(128, 8, 4096, 1408),
    "glm-5": Shape(256, 8, 6144, 2048),
    "glm-5.3-flash": Shape(288, 8, 4096, 2048),
    "gpt-oss-120b": Shape(128, 4, 2880, 2880),
    "granite-1b-a400m": Shape(32, 8, 1024, 512),
    "granite-3b-a800m": Shape(40, 8, 1536, 512),
    "kimi-k2": Shape(384, 8, 7168, 2048),
    "kimi-k3": Shape(896, 16, 3584, 3072),
    "lfm2-8b-a1b": Shape(32, 4, 2048, 1792),
    "llama-4-maverick": Shape(128, 1, 5120, 8192),
    "llama-4-scout": Shape(16, 1, 5120, 8192),
    "longcat-flash": Shape(512, 12, 6144, 2048),
    "minimax-m2": Shape(256, 8, 3072, 1536),
    "minimax-m3": Shape(128, 4, 6144, 3072),
    "mistral-small-4": Shape(128, 4, 4096, 2048),
    "mixtral-8x22b": Shape(8, 2, 6144, 16384),
    "nemotron-3-nano": Shape(128, 6, 2688, 1856, gated=False),
    "nemotron-3-super": Shape(512, 22, 1024, 2688, gated=False),
    "nemotron-3-ultra": Shape(512, 22, 2048, 5120, gated=False),
    "olmoe-1b-7b": Shape(64, 8, 2048, 1024),
    "qwen1.5-moe-a2.7b": Shape(60, 4, 2048, 1408),
    "qwen3-235b-a22b": Shape(128, 8, 4096, 1536),
    "qwen3-coder-480b": Shape(160, 8, 6144, 2560),
    "qwen3-next-80b": Shape(512, 10, 2048, 512),
    "qwen3.5-122b-a10b": Shape(256, 8, 3072, 1024),
    "qwen3.5-35b-a3b": Shape(256, 8, 2048, 512),
    "qwen3.5-397b-a17b": Shape(512, 10, 4096, 1024),
    "step-3.7-flash": Shape(288, 8, 4096, 1280),
    "switch-base-8": Shape(8, 1, 768, 3072, gated=False),
}

ROUTINGS = ("uniform", "skewed", "same")  # Of random logits.
MODEL_ROUTING = "model"  # The layer's own router, on hidden states.


def _by_name(*layers: LayerSpec) -> dict[str, LayerSpec]:
    return {layer.name: layer for layer in layers}


_QWEN3 = MODELS["qwen3-30b-a3b"]

# A name with tp8 is one of eight tensor-parallel ranks. INT4 has groups of 128 unless it says g32.
STANDARD_LAYERS = _by_name(
    LayerSpec("qwen3-30b-int4", _QWEN3, "int4"),
    LayerSpec("qwen3-30b-awq-fp16", _QWEN3, "int4", dtype=torch.float16, zero_points=True),
    LayerSpec("qwen3-30b-awq-g32", _QWEN3, "int4", group_size=32, zero_points=True),
    LayerSpec("qwen3-30b-nvfp4", _QWEN3, "nvfp4"),
    LayerSpec("qwen3-30b-fp8", _QWEN3, "fp8_block", "fp8"),
    LayerSpec("qwen3.5-35b-int4", MODELS["qwen3.5-35b-a3b"], "int4", shared=True, shared_gate=True),
    LayerSpec(
        "qwen3-next-fp8",
        MODELS["qwen3-next-80b"],
        "fp8_block",
        "fp8",
        shared=True,
        shared_gate=True,
    ),
    LayerSpec(
        "deepseek-v3-tp8-fp8",
        MODELS["deepseek-v3-tp8"],
        "fp8_block",
        "fp8",
        routing=Routing("sigmoid", num_groups=8, top_groups=4, scale=2.5),
        shared=True,
    ),
    LayerSpec(
        "kimi-k2-tp8-int4-g32",
        Shape(384, 8, 7168, 256),
        "int4",
        group_size=32,
        routing=Routing("sigmoid", scale=2.827),
        shared=True,
    ),
    LayerSpec("gpt-oss-20b-mxfp4", MODELS["gpt-oss-20b"], "mxfp4", oai=True),
)

# These show whether a rule carries over to other shapes, so no kernel may be tuned on them.
HELD_OUT_LAYERS = _by_name(
    LayerSpec(
        "glm-4.5-air-awq",
        MODELS["glm-4.5-air"],
        "int4",
        zero_points=True,
        routing=Routing("sigmoid"),
        shared=True,
    ),
    LayerSpec(
        "minimax-m2-fp8", MODELS["minimax-m2"], "fp8_block", "fp8", routing=Routing("sigmoid")
    ),
    LayerSpec("qwen3-235b-nvfp4", MODELS["qwen3-235b-a22b"], "nvfp4"),
    LayerSpec("gpt-oss-120b-mxfp4", MODELS["gpt-oss-120b"], "mxfp4", oai=True),
)

GGUF_LAYERS = _by_name(
    *(LayerSpec(f"qwen3-30b-{each}", _QWEN3, each) for each in ("q4_k", "q5_k", "q6_k", "q8_0"))
)

LAYERS = STANDARD_LAYERS | HELD_OUT_LAYERS | GGUF_LAYERS
LAYER_SETS = {"standard": STANDARD_LAYERS, "held-out": HELD_OUT_LAYERS, "gguf": GGUF_LAYERS}

# Every combination of these is one of the 168 cases of `turnout bench --all`.
STANDARD_MODELS = ("qwen3-30b-a3b", "mixtral-8x7b", "deepseek-v3-tp8", "gpt-oss-20b")
STANDARD_TOKENS = (1, 8, 64, 512, 4096, 16384)
STANDARD_PAIRS = (
    ("bf16", "bf16"),
    ("fp8_block", "fp8"),
    ("fp8", "fp8"),
    ("int8", "int8"),
    ("int4", "bf16"),
    ("int4", "fp8"),
    ("mxfp4", "bf16"),
)


def compute_types() -> dict[str, list[str]]:
    """Each format's compute types, the usual one first. Native compute is timed in "bf16"."""
    result = {"bf16": ["bf16"]}
    for name, row in quantized_formats().items():
        quantized = [compute for compute in row.computes if compute]
        # 8-bit checkpoints are mostly W8A8, and 4-bit ones W4A16.
        result[name] = [*quantized, "bf16"] if row.code_bits == 8 else ["bf16", *quantized]
    return result


@dataclass(frozen=True)
class Case:
    """One measurement."""

    device: str
    model: str  # Or the name of a real layer.
    format: str
    compute: str
    tokens: int
    routing: str
    impl: str
    us: float | None = None
    floor_us: float | None = None  # The roofline. This is its name in the JSON.
    rel_err: float | None = None
    error: str | None = None
    between_us: float | None = None  # The kernel between layers. `us` does not include it.
    config: str | None = None  # The fastest of a peer's configurations, if it has several.

    @property
    def untested(self) -> bool:
        """A peer that could not be run. It says nothing about the peer, so it has no record."""
        return self.impl != "turnout" and self.us is None

    def record(self) -> dict[str, object]:
        optional = "error", "between_us", "config"
        return {key: v for key, v in asdict(self).items() if key not in optional or v is not None}


def check_names(option: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{option} {name} is not known; use {', '.join(known)}")


def find_layers(names: Sequence[str]) -> list[LayerSpec]:
    """Real layers, by their own names or by those of their sets."""
    check_names("--layer", names, [*LAYER_SETS, *LAYERS])
    chosen = (each for name in names for each in LAYER_SETS.get(name, [name]))
    return [LAYERS[name] for name in dict.fromkeys(chosen)]


def layers_from_logits(models: Sequence[str], pairs: Sequence[tuple[str, str]]) -> list[LayerSpec]:
    shapes = {model: find_shape(model) for model in models}
    return [LayerSpec(m, shapes[m], *pair, from_logits=True) for m in models for pair in pairs]


def adapt_layers(layers: Sequence[LayerSpec], device: torch.device) -> list[LayerSpec]:
    """As `compute="auto"` would run them: with 16-bit activations where `device` lacks FP8."""
    adapted = (
        replace(spec, compute="bf16") if spec.compute == "fp8" and not has_fp8(device) else spec
        for spec in layers
    )
    return list(dict.fromkeys(adapted))


def find_shape(model: str) -> Shape:
    """A model's shape, by its name or written as ExKxHxI."""
    sizes = model.split("x")
    if len(sizes) == 4 and all(size.isdecimal() and int(size) > 0 for size in sizes):
        experts, top_k, hidden, inner = map(int, sizes)
        if top_k > experts:
            raise ValueError(f"--model {model} takes {top_k} of {experts} experts; lower the top-k")
        return Shape(experts, top_k, hidden, inner)
    if model not in MODELS:
        raise ValueError(
            f"--model {model} is not known; give experts, top-k, hidden and inner size as in "
            f"32x4x1024x512, or use {', '.join(MODELS)}"
        )
    return MODELS[model]


def choose_pairs(
    formats: Sequence[str], computes: Sequence[str], standard: bool = False
) -> list[tuple[str, str]]:
    """The supported (format, compute) pairs among those asked for. Each name must be in one."""
    known = compute_types()
    check_names("--format", formats, known)
    check_names("--compute", computes, dict.fromkeys(c for types in known.values() for c in types))
    if standard:
        offered = list(STANDARD_PAIRS)
    else:
        offered = [(f, c) for f, types in known.items() for c in types]
    pairs = [(f, c) for f, c in offered if not formats or f in formats]
    if computes:
        pairs = [(f, c) for f, c in pairs if c in computes]
    elif not standard:
        pairs = [(f, c) for f, c in pairs if c == known[f][0]]
    for option, names, side in (("--format", formats, 0), ("--compute", computes, 1)):
        for name in set(names) - {pair[side] for pair in pairs}:
            listed = ", ".join("/".join(pair) for pair in offered)
            raise ValueError(
                f"{option} {name} pairs with nothing else that was asked for; "
                f"the pairs of format/compute are {listed}"
            )
    return pairs
