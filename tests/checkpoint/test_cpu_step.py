"""Which attention a CPU decodes with. test_decoding.py compares its logits with the plain ones."""

import pytest
import torch
from kit.models import tiny_model

import turnout
from turnout import _native


@pytest.mark.parametrize(("width", "calls"), [(32, 2 * 3), (48, 0)])
def test_heads_that_suit_the_kernel_take_it(tmp_path, width, calls):
    reference, ids = tiny_model(head_dim=width), torch.tensor([[5, 6, 7]])
    reference.save_pretrained(tmp_path)
    with _native.kernel_report() as kernels:
        found = turnout.from_pretrained(tmp_path).generate(ids, max_new_tokens=4)
    assert [each["kernel"] for each in kernels].count("attention") == calls
    assert torch.equal(found, reference.generate(ids, max_new_tokens=4))
