"""What `device="auto"` and `compute="auto"` learn of a GPU."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from turnout import _native
from turnout._base.devices import default_device
from turnout.integrations.vllm import _function


@pytest.mark.parametrize("refuser", [None, "turnout", "torch"])
def test_auto_takes_the_cpu_if_the_gpu_or_its_driver_is_refused(monkeypatch, refuser):
    def answer(who, value):
        return Mock(return_value=value, side_effect=RuntimeError() if who == refuser else None)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", answer("torch", 0))
    monkeypatch.setattr(_native, "describe", answer("turnout", "a GPU"))
    assert default_device() == torch.device("cpu" if refuser else "cuda:0")


@pytest.mark.parametrize("with_fp8", [False, True])
def test_fused_experts_keeps_16_bits_where_there_is_no_fp8(monkeypatch, with_fp8):
    monkeypatch.setattr(_function, "has_fp8", lambda device: with_fp8)
    fp8, scales = torch.float8_e4m3fn, torch.ones(2)
    absent = "w1_zp w2_zp w1_bias w2_bias gemm1_clamp_limit gemm1_alpha gemm1_beta block_shape"
    config = SimpleNamespace(
        quant_dtype=fp8,
        use_int4_w4a16=False,
        **dict.fromkeys(["w1_scale", "w2_scale", "a1_scale", "a2_scale"], scales),
        **dict.fromkeys(absent.split()),
    )
    w1, w2 = torch.ones(2, 64, 32).to(fp8), torch.ones(2, 32, 32).to(fp8)
    x, ids = torch.full((1, 32), 17.0), torch.zeros(1, 1, dtype=torch.int32)
    y = _function.fused_experts(x, w1, w2, torch.ones(1, 1), ids, quant_config=config)
    exact = 32 * (32 * 17) ** 2
    assert y[0, 0].item() == pytest.approx(32 * 448 if with_fp8 else exact, rel=0.01)
