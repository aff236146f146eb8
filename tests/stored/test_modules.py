"""Layers and weights that the first release saved open with the same values and outputs."""

import copy
import subprocess
import sys
from pathlib import Path

import torch
from support.checks import assert_rows_close, assert_same_bits

import turnout
from turnout import _reference


def tolerance(compute, dtype):
    """Instruction sets differ in the order of sums, which can also move an 8-bit code by one."""
    if compute is None and dtype == torch.float32:
        return 1e-5
    return _reference.ROW_TOLERANCE[compute] / 2


def assert_as_saved(module, case, name):
    state = module.state_dict()
    assert list(state) == list(case["state"]), name
    assert_same_bits(tuple(state.values()), tuple(case["state"].values()), f"of {name}")
    compute = getattr(module, "experts", module).compute
    assert_rows_close(module(*case["in"]), case["out"], tolerance(compute, case["out"].dtype))


def test_saved_modules(stored):
    assert len(stored("modules")) == 24
    for name, case in stored("modules").items():
        assert_as_saved(case["saved"], case, name)


def test_saved_modules_have_the_attributes_of_new_ones(stored):
    experts = turnout.Experts(torch.ones(1, 2, 2), torch.ones(1, 2, 2))
    layer = turnout.MoE(torch.ones(1, 2), experts, 1, experts, shared_gate=torch.ones(1, 2))
    known = {type(new): {*vars(new), *new._buffers, "shared"} for new in (experts, layer)}
    for name, case in stored("modules").items():
        saved = case["saved"]
        assert {*vars(saved), *saved._buffers} <= known[type(saved)], name


def test_state_dicts(stored):
    for name, case in stored("modules").items():
        module = copy.deepcopy(case["saved"])
        module.load_state_dict({key: torch.zeros_like(t) for key, t in case["state"].items()})
        assert not module(*case["in"]).nan_to_num().any(), name
        module.load_state_dict(case["state"])
        assert_as_saved(module, case, name)


def test_quantized_and_packed_weights(stored):
    assert len(stored("weights")["quantized"]) == 10
    for name, case in stored("weights")["quantized"].items():
        assert_same_bits(case["saved"].dequantize(), case["values"], f"of {name}")
        for compute, packed in case["packed"].items():
            assert packed.compute == compute
            assert_same_bits(packed.unpack(), case["saved"], f"of {name}")
            output = turnout.linear(case["in"], packed)
            assert_rows_close(output, case["out"][compute], tolerance(compute, output.dtype))


def test_packed_plain_tensors(stored):
    for name in ("stack", "codes"):
        packed, weight = stored("weights")["plain"][name]
        assert_same_bits(packed.unpack(), weight)


def test_a_process_that_has_not_imported_turnout_opens_an_old_file():
    program = """
import gzip, io, sys, torch
cases = torch.load(io.BytesIO(gzip.open(sys.argv[1]).read()), weights_only=False)
print(*sorted({str(type(case["saved"])) for case in cases.values()}))
"""
    command = sys.executable, "-c", program, Path(__file__).parent / "format-1/modules.pt.gz"
    printed = subprocess.check_output(command, text=True)
    assert printed == "<class 'turnout.Experts'> <class 'turnout.MoE'>\n"
