"""The emulation notices the mistakes of the kernels in mistakes/, under every seed."""

import re

import pytest

pytestmark = pytest.mark.emulated

SEEDS = 32
# A pipeline that is out of step may also break a barrier's count, or never finish.
DERAILED = r"^wrong$|deadlock|more than its \d arrivals|ended before a copy"

OUTCOMES = {
    "none": "^right$",
    "two_host_threads": "^right$",
    "no_wait_for_full": DERAILED,
    "no_wait_for_cp_async": DERAILED,
    "no_wait_for_empty": DERAILED,
    "wrong_phase": DERAILED,
    "early_release": "^wrong$",
    "sums_read_early": "^wrong$",
    "read_unwritten": "^wrong$",
    "no_warp_sync": "^wrong$",
    "no_block_sync": "^wrong$",
    "operand_changed": "changed a wgmma's register operand",
    "cp_async_without_fence": "no fence_proxy_async",
    "store_without_fence": "no fence_proxy_async",
    "too_many_bytes": (
        r"deadlock in block \d\n"
        r"  threads 0 to 127: at the mbarrier at byte 2048, whose phase 0 lacks .* 16 bytes\n"
        r"  threads 128 to 159: at the mbarrier at byte 2064, whose phase 0 lacks 4 of 4 arrivals"
    ),
    "missed_barriers": (
        "deadlock in block 0\n"
        "  threads 0 to 63: at barrier 3, which 64 of 96 threads have reached\n"
        "  threads 64 to 69: in shuffle, waiting for the rest of the warp\n"
        "  threads 70 to 95: ended\n"
    ),
    "store_past_end": "a store reached byte 8196 of shared memory|AddressSanitizer",
    "copy_past_end": "tma_load_bulk reaches bytes 8176 to 8208 of shared memory",
    "misaligned_target": "tma_load_bulk needs shared memory aligned to 16 bytes",
    "misaligned_source": "tma_load_bulk needs a source aligned to 16 bytes",
    "copy_outlives_block": "the block ended before a copy",
    "wgmma_outlives_thread": "a wgmma that no wgmma_wait covers",
    "uninitialized_mbarrier": "is not initialized",
    "diverged_warp": "while others of its warp wait in",
    "too_many_registers": "registers, and it has 64512",
    "too_many_threads": "a block has 1056 threads",
    "no_blocks": "the grid has 0 blocks",
    "too_much_memory": "233472 bytes of shared memory",
    "pdl_without_wait": "no thread calls wait_for_previous_kernel",
}


@pytest.mark.parametrize("scenario", OUTCOMES)
def test_a_mistake_is_noticed_and_the_next_launch_works(run_program, scenario):
    program = run_program("turnout_mistakes", SEEDS, scenario, "none")
    if program.returncode != 0:  # A sanitizer was the first to notice.
        assert re.search(OUTCOMES[scenario], program.stderr), program.stderr
        return
    outcomes = program.stdout.strip().split("\n\n")
    assert outcomes[1::2] == ["right"] * SEEDS
    assert not [text for text in outcomes[::2] if not re.search(OUTCOMES[scenario], text)]


def test_the_seed_alone_decides_the_schedule(run_program):
    first, second = (run_program("turnout_mistakes", SEEDS, "wrong_phase").stdout for _ in range(2))
    assert first == second
    assert len(set(re.findall(r"block \d+: thread \d+", first))) > 1
