"""Random projections in each format, written from its specification with plain arithmetic."""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn


def words(fields, bits):
    """Packs along the last dimension, lowest field first."""
    fields = fields.long().unflatten(-1, (-1, 32 // bits))
    return (fields << (bits * torch.arange(32 // bits))).sum(-1).int()


def _grouped(weight, bits, group_size, symmetric, shuffled):
    outputs, inputs = weight.shape
    index = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
    grid = outputs, int(index[-1]) + 1
    index = index[torch.randperm(inputs)] if shuffled else index
    codes = torch.randint(2**bits, weight.shape)
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, grid)
    scales = ((0.1 + 0.2 * torch.rand(grid)) / 2**bits).half()
    return codes, zeros, scales, index.int(), (codes - zeros[:, index]) * scales.float()[:, index]


def gptq(bits=4, group_size=64, sym=True, desc_act=False, version="gptq"):
    def encode(stem, weight):
        codes, zeros, scales, index, values = _grouped(weight, bits, group_size, sym, desc_act)
        zeros = words(zeros.T, bits)
        if version == "gptq":
            zeros = (zeros.long() - words(torch.ones(32 // bits), bits)).int()
        tensors = {"qweight": words(codes, bits).T, "qzeros": zeros, "scales": scales.T}
        return tensors | {"g_idx": index}, values

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    config |= {"desc_act": desc_act, "checkpoint_format": version}
    return config | {"meta": {"quantizer": ["gptqmodel:4.0.0"]}}, encode


def awq():
    def shuffled(fields):
        return words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def encode(stem, weight):
        codes, zeros, scales, _, values = _grouped(weight, 4, 64, False, False)
        return {"qweight": shuffled(codes), "qzeros": shuffled(zeros), "scales": scales.T}, values

    return {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True}, encode


def compressed_act_order():
    """As compressed-tensors wrote it until it dropped `actorder: group`."""

    def encode(stem, weight):
        codes, zeros, scales, index, values = _grouped(weight, 4, 64, False, True)
        tensors = {"weight_packed": words(codes, 4), "weight_scale": scales, "weight_g_idx": index}
        tensors |= {"weight_zero_point": words(zeros.T, 4).T}
        return tensors | {"weight_shape": torch.tensor(weight.shape)}, values

    weights = {"num_bits": 4, "symmetric": False, "group_size": 64, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}, encode


def block_fp8():
    def encode(stem, weight):
        codes = (100 * torch.randn_like(weight)).clamp(-448, 448).to(E4M3)
        rows, columns = (torch.arange(size) // 128 for size in weight.shape)
        scales = (1 + torch.rand(rows[-1] + 1, columns[-1] + 1)) / 2000
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * scales[rows][
            :, columns
        ]

    return {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}, encode


def static_fp8():
    """Each projection has its own scale, and its own scale for inputs."""

    def encode(stem, weight):
        scale = torch.tensor(0.01 if "gate" in stem else 0.04)
        codes = (weight / scale).to(E4M3)
        tensors = {"weight": codes, "weight_scale": scale, "input_scale": 0.05 + torch.rand(()) / 9}
        return tensors, codes.float() * scale

    return {"quant_method": "fp8", "activation_scheme": "static"}, encode


def fp4_codes(*shape):
    codes = torch.randint(16, shape)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), E2M1[codes]


def modelopt_nvfp4():
    def encode(stem, weight):
        codes, values = fp4_codes(*weight.shape)
        scales = (400 * torch.rand(len(weight), weight.shape[1] // 16)).to(E4M3)
        overall = (1 + torch.rand(())) / 10000
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": overall}
        values = values * scales.float().repeat_interleave(16, 1) * overall
        return tensors | {"input_scale": torch.tensor(0.01)}, values

    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, encode


FORMATS = {
    "gptq4": gptq(),
    "gptq4-zeros-rows": gptq(sym=False, group_size=-1),
    "gptq4-v2-act-order": gptq(sym=False, desc_act=True, version="gptq_v2"),
    "gptq4-partial-group": gptq(group_size=128, desc_act=True),
    "gptq8-zeros": gptq(8, 32, sym=False),
    "gptq8-v2": gptq(8, version="gptq_v2"),
    "awq": awq(),
    "compressed-act-order": compressed_act_order(),
    "block-fp8": block_fp8(),
    "static-fp8": static_fp8(),
    "modelopt-nvfp4": modelopt_nvfp4(),
}
