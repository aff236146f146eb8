"""`turnout info --check`."""

import ctypes
import re
import sys
from types import SimpleNamespace

import pytest
import torch

import turnout
from turnout import _cli, _native
from turnout._bench import check
from turnout._cli import info
from turnout._weights.formats import format_of
from turnout._weights.quantized import format_table

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
FORWARD = turnout.MoE.forward


@pytest.fixture
def report(monkeypatch, capsys):
    """Runs the command as if there were no GPU, and returns its status and its output."""
    monkeypatch.setattr(sys, "argv", ["turnout", "info", "--check"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)

    def command():
        with pytest.raises(SystemExit) as ended:
            _cli.main()
        return ended.value.code, capsys.readouterr().out

    return command


@pytest.fixture
def two_layers(monkeypatch):
    """INT4 with 16-bit activations, and with FP8 ones."""
    pairs = ("int4", "bf16"), ("int4", "fp8")
    chosen = [next(spec for spec in check.layers(CPU) if spec.pair == pair) for pair in pairs]
    monkeypatch.setattr(check, "layers", lambda device: chosen)


def test_every_case_passes_on_the_cpu(report):
    status, text = report()
    assert status == 0, text
    assert f"\n{2 * len(check.layers(CPU))} passed, 0 failed, 0 left out\n" in text
    assert all(part in text for part in (turnout.__version__, torch.__version__, "\ndriver "))
    assert _native.describe(CPU) in text
    assert re.search(r"\nint4 g32 zeros +none +bfloat16 +\w+ +100 +0\.\d\d% +ok +\w+ .*layer", text)


@pytest.mark.gpu
def test_every_case_passes_on_the_gpu_and_the_batches_reach_each_kernel():
    results = [result for result in check.run(GPU) if not result.left_out]
    assert results and not [result for result in results if result.failure]
    few, some, many = check.TOKENS["cuda"]
    expected = {few: {"decode"}, some: {"streaming"}, many: {"wide", "unswapped"}}
    for result in results:
        ran = {k.get("schedule", k["kernel"]) for k in result.kernels if k["kernel"] != "linear"}
        assert ran & expected[result.tokens], result


@pytest.mark.parametrize("device", [CPU, GPU], ids=str)
def test_the_table_has_every_format_and_compute_of_the_device(device):
    specs = check.layers(device)
    found = {
        (format_of(s.dtype) if s.format == "bf16" else s.format, s.compute_argument) for s in specs
    }
    for name, row in format_table().items():
        if row.gguf_type or name == "float32":
            on_gpu = bool(row.gguf_type) and row.runs_on_gpu
            assert (name in dict(found)) == (device == CPU or on_gpu)
        else:
            assert {(name, compute) for compute in row.computes} <= found
    assert {spec.group_size for spec in specs if spec.zero_points} == {0, 32, 64, 128}
    assert {spec.shared for spec in specs} == {False, True}


def scale_one_row(self, x):
    y = FORWARD(self, x)
    y[50:51] *= 1.2
    return y


def lose_one_value(self, x):
    y = FORWARD(self, x)
    y[50:51, 7] = torch.nan
    return y


def flip_a_last_bit(self, x):
    y = FORWARD(self, x)
    y.view(torch.int16)[99:, 7] ^= 1
    return y


def refuse_many_tokens(self, x):
    if len(x) > 50:
        raise RuntimeError("out of memory")
    return FORWARD(self, x)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (scale_one_row, "a row is off by"),
        (lose_one_value, "a row is off by inf"),
        (flip_a_last_bit, "token 99 has other bits alone"),
        (refuse_many_tokens, "out of memory"),
    ],
)
def test_a_wrong_result_fails_its_case(report, monkeypatch, two_layers, forward, words):
    monkeypatch.setattr(turnout.MoE, "forward", forward)
    status, text = report()
    assert status == 1 and "2 passed, 2 failed" in text
    assert len(re.findall(rf" 100 .* FAILED .*{words}", text)) == 2


def test_no_case_is_blamed_for_an_earlier_fault(report, monkeypatch, two_layers):
    def fault(*_):
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(turnout.MoE, "forward", fault)
    monkeypatch.setattr(check, "synchronize", fault)
    status, text = report()
    assert status == 1 and "0 passed, 1 failed" in text


def test_a_compute_type_that_the_device_lacks_is_no_failure(report, monkeypatch, two_layers):
    monkeypatch.setattr(check, "has_fp8", lambda device: False)
    status, text = report()
    assert status == 0 and "2 passed, 0 failed, 2 left out" in text
    assert len(re.findall(r"int4 +fp8 .* not supported", text)) == 2


def test_gguf_is_left_out_without_its_package(report, monkeypatch):
    last = check.layers(CPU)[-1:]
    monkeypatch.setattr(check, "layers", lambda device: last)
    monkeypatch.setitem(sys.modules, "gguf", None)
    status, text = report()
    assert status == 0 and "not checked: install 'turnout[gguf]'" in text


def test_each_gpu_is_checked_unless_it_is_refused(report, monkeypatch):
    def describe(device):
        if device == GPU:
            raise RuntimeError("it is too old")
        return "a device"

    checked = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(_native, "describe", describe)
    monkeypatch.setattr(info, "run", lambda device: checked.append(str(device)) or [])
    status, text = report()
    assert status == 0 and checked == ["cpu", "cuda:1"]
    assert "cuda:0     not usable: it is too old\n" in text
    assert "cuda:1     a device\n" in text


def test_the_report_names_no_user_or_host(report, monkeypatch, two_layers, tmp_path):
    def refuse(weights):
        raise RuntimeError("no /home/ada lovelace/env/a.so or '/scratch/ada/b.so' for int4/fp8")

    def driver_version(pointer):
        ctypes.cast(pointer, ctypes.POINTER(ctypes.c_int))[0] = 12080

    (file := tmp_path / "version").write_text("Module for x86_64  570.86.15  Build (ada@engine)\n")
    driver = SimpleNamespace(cuDriverGetVersion=driver_version)
    monkeypatch.setenv("HOME", "/home/ada lovelace")
    monkeypatch.setattr(info, "_DRIVER_FILE", file)
    monkeypatch.setattr(
        info, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": lambda _: driver})
    )
    monkeypatch.setattr(check, "prepack", refuse)
    status, text = report()
    assert status == 1 and "no a.so or 'b.so' for int4/fp8" in text
    assert "driver     570.86.15, CUDA 12.8\n" in text
    assert not re.search("ada|lovelace|engine", text)
