"""Turnout: the mixture-of-experts layer on quantized weights, for NVIDIA GPUs and CPUs."""

from turnout import compat, tile
from turnout._base import VERSION as __version__  # noqa: F401
from turnout._base.pickling import install_migration as _install_migration
from turnout._checkpoint import CheckpointError
from turnout._layers.activation import Activation
from turnout._layers.linear import grouped_linear, int8_linear, linear
from turnout._layers.moe import Experts, MoE
from turnout._layers.routing import Plan, plan, route
from turnout._model.pretrained import from_pretrained
from turnout._parallel.expert_parallel import ExpertParallel
from turnout._parallel.split import expert_range, split_experts
from turnout._training import gradients as _gradients  # noqa: F401
from turnout._weights.packed import PackedWeight, prepack
from turnout._weights.quantized import QuantizedWeight, quantize
from turnout.integrations import _register
from turnout.tile._headers import include_dir

__all__ = [
    "Activation",
    "CheckpointError",
    "ExpertParallel",
    "Experts",
    "MoE",
    "PackedWeight",
    "Plan",
    "QuantizedWeight",
    "compat",
    "expert_range",
    "from_pretrained",
    "grouped_linear",
    "include_dir",
    "int8_linear",
    "linear",
    "plan",
    "prepack",
    "quantize",
    "route",
    "split_experts",
    "tile",
]

# Files from torch.save then name this module, and not the private ones that define them.
for _name in set(__all__) - {"compat", "tile"}:
    globals()[_name].__module__ = __name__

_install_migration()
_register.register()
