"""Checkpoints whose tensors come from the library that defines the format."""

import importlib
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from kit import folders, formats, more_formats
from kit.folders import assert_loads_as, quantized
from kit.models import assert_same_logits, stock

import turnout

# The libraries multiply NVFP4's three factors in other orders: three roundings in float32.
NVFP4_RTOL = 3 * torch.finfo(torch.float32).eps


def linear_of(weight):
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    linear.weight.copy_(weight)
    return linear


def peaks(weight, arguments):
    """The least and the greatest weight of each region that shares a scale."""
    if arguments.strategy == "tensor":
        return weight.min(), weight.max()
    region = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    low, high = torch.nn.functional.max_pool2d(
        torch.stack((-weight, weight)), region, ceil_mode=True
    )
    return -low, high


@pytest.mark.parametrize(
    "preset",
    [
        "W4A16",
        "W4A16_ASYM",
        "W8A16",
        "W4AFP8",
        "W8A8",
        "FP8",
        "FP8_DYNAMIC",
        "FP8_BLOCK",
        "MXFP4A16",
        "NVFP4",
    ],
)
def test_compressed_tensors(saved, tmp_path, preset):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = library.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size == 128:
        scheme.weights.group_size = 64

    def encode(stem, weight):
        linear, overall = linear_of(weight), None
        library.initialize_module_for_quantization(linear, scheme)
        if preset == "NVFP4":
            overall = linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
            linear.input_global_scale.fill_(100)
        if preset == "FP8":
            linear.input_scale.fill_(0.1)
        scales, zeros = calculate_qparams(*peaks(weight, scheme.weights), scheme.weights, overall)
        linear.weight_scale.copy_(scales)
        linear.weight_zero_point.copy_(zeros)
        compress_module(linear)
        tensors = {name: tensor.clone() for name, tensor in linear.state_dict().items()}
        decompress_module(linear)
        return tensors, linear.weight.data

    config, tensors, floats = quantized(saved(), None, encode)
    config["quantization_config"] = library.QuantizationConfig(
        config_groups={"group_0": scheme}, format=scheme.format, quantization_status="compressed"
    ).model_dump(mode="json")
    assert_loads_as(tmp_path, config, tensors, floats)


@pytest.mark.parametrize(
    "options",
    ["int4", "int4 --asymmetric", "int4 --group-size 0", "int8", "fp8", "fp8_block", "mxfp4"],
)
def test_ours_read_back_in_compressed_tensors(saved, tmp_path, command, options):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.utils.match import match_name

    out = tmp_path / "out"
    assert command("quantize", saved(), out, "--format", *options.split())[0] == 0
    config, tensors = folders.read(out)
    parsed = library.QuantizationConfig.model_validate(config.pop("quantization_config"))
    scheme, compressor = (
        parsed.config_groups["group_0"],
        BaseCompressor.get_value_from_registry(parsed.format),
    )
    model, (_, floats) = turnout.from_pretrained(out, compute=None), folders.read(saved())
    found = folders.packed_weights(model)
    for name, values in found.items():
        state = {
            "weight" + key[len(name) :]: t for key, t in tensors.items() if key.startswith(name)
        }
        weight = compressor.decompress(state, scheme)["weight"]
        assert weight.float().equal(values)
        assert (values - floats[name]).norm() < 0.13 * floats[name].norm()
    matrices = {name for name, t in floats.items() if t.dim() == 2 and "embed" not in name}
    *stems, pattern = parsed.ignore
    matched = {name for name in matrices if match_name(name.removesuffix(".weight"), pattern)}
    assert {f"{stem}.weight" for stem in stems} == matched == matrices - found.keys()
    assert_same_logits(model, stock(folders.write(tmp_path / "plain", config, floats | found)))


def integer_grid(weight, bits, group_size, symmetric, index):
    """Scales and zero points for a library's packer, and weights that lie on their grid."""
    grid = len(weight), weight.shape[1] // group_size
    scales = ((0.1 + 0.2 * torch.rand(grid)) / 2**bits).half().float()
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, grid)
    values = (torch.randint(2**bits, weight.shape) - zeros[:, index]) * scales[:, index]
    return linear_of(values), scales, zeros


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize(
    ("bits", "sym", "desc_act"),
    [(4, True, False), (4, False, True), (8, False, True), (3, False, False), (2, False, True)],
)
def test_gptqmodel(saved, tmp_path, version, bits, sym, desc_act):
    library = pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    settings = {"bits": bits, "group_size": 64, "sym": sym, "desc_act": desc_act}
    quantization = library.QuantizeConfig(**settings, format=version)
    quantization.meta_set_versionable("quantizer", [f"gptqmodel:{library.__version__}"])

    def encode(stem, weight):
        outputs, inputs = weight.shape
        index = (torch.randperm(inputs) if desc_act else torch.arange(inputs)).int() // 64
        module = TorchLinear(**settings, in_features=inputs, out_features=outputs)
        module.pack_original(*integer_grid(weight, bits, 64, sym, index), index)
        module.post_init()
        values = module.dequantize_weight().T
        if version == "gptq":
            convert_gptq_v2_to_v1_format_module(module, quantization)
        return module.state_dict(), values

    fields = formats.gptq(**settings, version=version)[0] | quantization.to_dict()
    assert_loads_as(tmp_path, *quantized(saved(), fields, encode))


def test_autoawq(saved, tmp_path, monkeypatch):
    spec = importlib.util.find_spec("awq")
    if spec is None:
        pytest.skip("autoawq is not installed")
    # Its packer runs anywhere, but the package's models import an older transformers.
    for name in ("awq", "awq.modules.linear"):
        path = "/".join((spec.submodule_search_locations[0], *name.split(".")[1:]))
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__path__=[path], __spec__=spec))
    gemm = importlib.import_module("awq.modules.linear.gemm")

    def encode(stem, weight):
        linear, scales, zeros = integer_grid(
            weight, 4, 64, False, torch.arange(weight.shape[1]) // 64
        )
        module = gemm.WQLinear_GEMM.from_linear(linear, 4, 64, scales=scales.T, zeros=zeros.T)
        values = gemm.dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, 64)
        return module.state_dict(), values.T

    assert_loads_as(tmp_path, *quantized(saved(), formats.awq()[0], encode))


def test_modelopt(saved, tmp_path, monkeypatch):
    if not hasattr(torch.jit, "script"):  # ModelOpt still uses it, on functions that run without.
        monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    library = pytest.importorskip("modelopt.torch.quantization.qtensor")

    def encode(stem, weight):
        codes, scales, overall = library.NVFP4QTensor.quantize(weight, 16)
        tensors = {
            "weight": codes._quantized_data,
            "weight_scale": scales,
            "weight_scale_2": overall,
        }
        return tensors, codes.dequantize(scale=scales, double_scale=overall, block_sizes={-1: 16})

    checkpoint = quantized(saved(), formats.modelopt_nvfp4()[0], encode)
    assert_loads_as(tmp_path, *checkpoint, rtol=NVFP4_RTOL)


def assert_runs_as(folder, config, tensors, floats):
    """For weights that are held as floats."""
    model = turnout.from_pretrained(folders.write(folder / "packed", config, tensors), compute=None)
    found = folders.packed_weights(model)
    assert len(found) == 2 * 4 * 3 and all(found[name].equal(floats[name]) for name in found)
    del config["quantization_config"]
    assert_same_logits(model, stock(folders.write(folder / "plain", config, floats)))


def test_modelopt_mxfp8(saved, tmp_path, monkeypatch):
    if not hasattr(torch.jit, "script"):
        monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    library = pytest.importorskip("modelopt.torch.quantization.qtensor")

    def encode(stem, weight):
        codes, scales = library.MXFP8QTensor.quantize(weight)
        tensors = {"weight": codes._quantized_data, "weight_scale": scales}
        return tensors, codes.dequantize(scale=scales)

    assert_runs_as(tmp_path, *quantized(saved(), {"quant_algo": "MXFP8"}, encode))


@pytest.mark.parametrize(("kind", "nested"), [("nf4", False), ("nf4", True), ("fp4", True)])
def test_bitsandbytes(saved, tmp_path, kind, nested):
    library = pytest.importorskip("bitsandbytes.functional")

    def encode(stem, weight):
        codes, state = library.quantize_4bit(
            weight.bfloat16(), quant_type=kind, compress_statistics=nested
        )
        tensors = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
        return tensors | {"weight": codes}, library.dequantize_4bit(codes, state).float()

    assert_runs_as(tmp_path, *quantized(saved(), {"quant_method": "bitsandbytes"}, encode))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("packing", ["auto_round", "auto_round:auto_gptq"])
def test_auto_round(saved, tmp_path, packing, bits):
    library = pytest.importorskip("auto_round.export.export_to_autoround.export")
    symmetric = "gptq" in packing  # As AutoRound pairs them.
    kind = library.dynamic_import_quant_linear_for_packing(packing, bits, 64, symmetric)

    def encode(stem, weight):
        outputs, inputs = weight.shape
        linear, scales, zeros = integer_grid(
            weight, bits, 64, symmetric, torch.arange(inputs) // 64
        )
        module = kind(bits, 64, inputs, outputs, False)
        module.device = "cpu"
        module.pack(linear, scales, 2 ** (bits - 1) if symmetric else zeros, None, "cpu")
        return module.state_dict(), linear.weight.data

    assert_loads_as(
        tmp_path, *quantized(saved(), *more_formats.auto_round(packing, encode, bits=bits))
    )


@pytest.mark.parametrize("dtype", ["int4", "uint4", "fp4"])
def test_quark(saved, tmp_path, dtype):
    packer = pytest.importorskip("quark.torch.utils.pack").create_pack_method("per_group", dtype)

    def encode(stem, weight):
        if dtype == "fp4":
            values, scales = formats.fp4_codes(*weight.shape)[1], weight[:, ::32]
            tensors = {"weight_scale": torch.full_like(scales, 122, dtype=torch.uint8)}
            return tensors | {"weight": packer.pack(values, True)}, values / 32
        codes, zeros, scales, _, values = formats._grouped(weight, 4, 64, dtype == "int4", False)
        codes, zeros = (packer.pack(t.int() - 8 * (dtype == "int4"), True) for t in (codes, zeros))
        return {"weight": codes, "weight_zero_point": zeros, "weight_scale": scales.T}, values

    assert_loads_as(tmp_path, *quantized(saved(), *more_formats.quark(dtype, encode)))
