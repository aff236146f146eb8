"""Turnout: the mixture-of-experts layer on quantized weights, for Hopper GPUs and CPUs."""

from turnout import compat, tile
from turnout._activation import Activation
from turnout._checkpoint import CheckpointError, from_pretrained
from turnout._experts import Experts
from turnout._linear import grouped_linear, int8_linear, linear
from turnout._moe import MoE
from turnout._packed import PackedWeight, prepack
from turnout._parallel.expert_parallel import ExpertParallel
from turnout._parallel.split import expert_range, split_experts
from turnout._quantize import quantize
from turnout._quantized import QuantizedWeight
from turnout._routing import Plan, plan, route
from turnout.integrations import _register
from turnout.tile._headers import include_dir

__version__ = "0.1.0"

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

_register.register()
