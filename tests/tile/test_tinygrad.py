"""turnout.integrations.tinygrad, with tinygrad as it is published."""

import functools
import shutil
import struct

import pytest
import torch
from support.checks import assert_equal, assert_same_bits

import turnout
from turnout.tile import _driver

tinygrad = pytest.importorskip("tinygrad")

from tinygrad import Context, Tensor, TinyJit, dtypes  # noqa: E402
from tinygrad.engine import realize  # noqa: E402

from turnout.integrations import tinygrad as integration  # noqa: E402
from turnout.integrations.tinygrad import as_torch, custom_kernel, forward  # noqa: E402

pytestmark = pytest.mark.hopper
MATMUL = "examples/tile/pipelined_matmul.cu", "matmul_from_pointers"
OF_SHAPE = MATMUL[0], "matmul_of_shape<130, 72, 64>"
ON_GPU = pytest.param("CUDA", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def torch_gets_its_context_back(request):
    yield
    if request.node.get_closest_marker("gpu"):
        _driver.call("cuCtxSetCurrent", _driver.primary_context(0))


@pytest.fixture
def cpu():
    """tinygrad compiles its CPU kernels with clang, which has bfloat16 only from version 15."""
    if not shutil.which("clang"):
        pytest.skip("tinygrad's CPU device needs clang")
    with Context(EMULATED_DTYPES="bfloat16"):
        yield "CPU"


def put(values, device, dtype=dtypes.bfloat16):
    return Tensor(values.float().numpy(), device=device).cast(dtype).realize()


def get(tensor):
    return torch.from_numpy(tensor.float().numpy())


@pytest.fixture(params=[pytest.param("CPU", marks=pytest.mark.emulated), ON_GPU])
def kernel_device(request, compiled, monkeypatch):
    """With no GPU, tinygrad still schedules the kernel, and hands its launch to the emulation."""
    torch.manual_seed(0)
    if request.param == "CUDA":
        yield "CUDA"
        return
    emulated, get_runtime = request.getfixturevalue("emulated"), realize.get_runtime

    def launch(name, *buffers, global_size, local_size, vals, **_):
        tinygrad.Device["CPU"].synchronize()
        packed = [struct.pack("Q", buffer.va_addr) for buffer in buffers]
        packed += [struct.pack("i", value) for value in vals]
        emulated.launch_packed(name, packed, global_size[0], local_size[0])

    def runtime(device, program, **options):
        for kernel in (compiled(*MATMUL), compiled(*OF_SHAPE)):
            if (binary := program.to_elf()).name == kernel.symbol:
                assert binary.lib == kernel.cubin
                assert all(entry[2] == dtypes.int32 for entry in binary.signature[3:])
                return functools.partial(launch, kernel.name)
        return get_runtime(device, program, **options)

    monkeypatch.setattr(integration, "_require_hopper", lambda tensors: None)
    monkeypatch.setattr(realize, "get_runtime", runtime)
    with Context(JIT=2):  # With no graphs.
        yield request.getfixturevalue("cpu")


@pytest.fixture
def matmul(compiled):
    def run(a, b):
        (m, k), n = a.shape, b.shape[0]
        c = Tensor.empty(m, n, dtype=dtypes.bfloat16, device=a.device)
        return custom_kernel(compiled(*MATMUL), c, a, b, m, n, k, grid=2, threads=384)[0]

    return run


def product(a, b):
    return (a.double() @ b.double().T).bfloat16()


def test_the_matmul_is_a_node_among_tinygrads_own(kernel_device, matmul):
    a, b, c = (torch.randint(-2, 3, shape) for shape in ((130, 72), (72, 264), (40, 264)))
    ta, tb, tc = (put(values, kernel_device) for values in (a, b, c))
    result = matmul(matmul(ta + 1, tb.T).relu(), tc).float() + 1
    assert_equal(get(result), product(product(a + 1, b.T).relu(), c).float() + 1)
    assert_equal(get(matmul(ta, ta)), product(a, a))
    assert_equal(get(matmul(ta[3:9], ta[100:])), product(a[3:9], a[100:]))


def test_tinyjit_replays_it_on_new_tensors(kernel_device, compiled, matmul):
    @TinyJit
    def jitted(a, b):
        c = Tensor.empty(130, 72, dtype=dtypes.bfloat16, device=a.device)
        return custom_kernel(compiled(*OF_SHAPE), c, a * 2, b, grid=2, threads=384)[0] * 2

    for _ in range(4):
        a, b = torch.randint(-4, 5, (130, 64)), torch.randint(-4, 5, (72, 64))
        tensors = put(a, kernel_device), put(b, kernel_device)
        assert_equal(get(jitted(*tensors)), product(a, b) * 4)
    with_integers = TinyJit(matmul)
    with_integers(*tensors)
    with pytest.raises(RuntimeError, match="make it a template argument"):
        with_integers(*tensors)


@pytest.mark.gpu
def test_a_launch_from_torch_keeps_its_order_in_the_context_that_tinygrad_leaves(compiled):
    a, c = torch.zeros(2, 64, 64, dtype=torch.bfloat16, device="cuda")
    torch.cuda.synchronize()
    put(torch.ones(1), "CUDA")
    assert int(_driver.call("cuCtxGetCurrent")) != _driver.primary_context(0)
    for value in (1, 2):  # The first launch loads the kernel, which may wait for the GPU.
        torch.cuda._sleep(10**8)
        a.fill_(value)
        compiled(*MATMUL)(c, a, a, 64, 64, 64, grid=1, threads=384)
        assert_equal(c.cpu(), torch.full((64, 64), 64 * value**2))


@pytest.mark.gpu
def test_each_library_waits_for_the_others_work():
    tensor = put(torch.zeros(64), "CUDA", dtypes.float32)
    for value in (1, 2):  # The first time, tinygrad is slow because it compiles.
        with as_torch(tensor) as (view,):
            torch.cuda._sleep(10**8)
            view.fill_(value)
        doubled = (tensor * 2).realize()
        with as_torch(doubled) as (view,):
            assert view.tolist() == [2 * value] * 64


def test_what_tinygrad_cannot_launch_is_refused(compiled):
    half, single = (Tensor.empty(8, 8, dtype=t, device="CPU") for t in (dtypes.bfloat16, "float32"))
    pointers, layouts = compiled(*MATMUL), compiled("examples/tile/matmul.cu", "plain_matmul")
    for error, message, arguments in [
        (TypeError, "take pointers first and then ints", (layouts, half, half, half)),
        (TypeError, "argument 1 .* the kernel takes", (pointers, half, single, half, 8, 8, 8)),
        (TypeError, "pass a tinygrad Tensor", (pointers, torch.ones(1), half, half, 8, 8, 8)),
        (TypeError, "takes 6 arguments", (pointers, half)),
        (ValueError, "set DEV=CUDA", (pointers, half, half, half, 8, 8, 8)),
    ]:
        with pytest.raises(error, match=message):
            custom_kernel(*arguments, grid=1, threads=384)


@pytest.fixture(params=["CPU", ON_GPU])
def device(request):
    torch.manual_seed(0)
    return request.getfixturevalue("cpu") if request.param == "CPU" else "CUDA"


def make_layer(device):
    up, gate, down = torch.randn(4, 64, 128), torch.randn(4, 64, 128), torch.randn(4, 128, 64)
    weights = (turnout.quantize(w.bfloat16() / 8, "int4", 32) for w in (up, down, gate))
    experts = turnout.Experts(*weights, device=device.lower())
    return turnout.MoE(torch.randn(4, 128).bfloat16(), experts, top_k=2)


def test_a_view_is_the_tensors_own_memory_and_keeps_it(device):
    tensor = put(torch.arange(12).view(3, 4), device, dtypes.int32)
    with as_torch(tensor, tensor[1:]) as (view, tail):
        assert tail.data_ptr() == view.data_ptr() + 16
        view += 100
    assert (tensor + 1).tolist() == (torch.arange(12).view(3, 4) + 101).tolist()
    del tensor
    with as_torch(put(torch.zeros(3, 4), device, dtypes.int32)):
        assert view.flatten().tolist() == list(range(100, 112))


@pytest.mark.parametrize("shape", [(2, 9, 128), (0, 128)])
def test_the_layer_reads_and_writes_tinygrads_memory(device, shape):
    layer, x, seen = make_layer(device), torch.randn(shape).bfloat16(), []
    expected = layer(x.to(device.lower())).cpu()
    layer.register_forward_hook(
        lambda _, given, y: seen.extend([given[0].data_ptr(), y.data_ptr()])
    )
    tiny_x = put(x / 2, device) * 2 if x.numel() else put(x, device)
    y = forward(layer, tiny_x)
    assert_same_bits(get(y).bfloat16(), expected)
    if x.numel():
        memories = [tensor.uop.buffer._buf for tensor in (tiny_x, y)]
        assert seen == [memory.value if device == "CUDA" else memory.va_addr for memory in memories]


def test_experts_take_ids_and_weights_and_an_input_with_strides(device):
    experts, x = make_layer(device).experts, torch.randn(7, 128).bfloat16()
    ids, weights = turnout.route(torch.randn(7, 4), 2)
    expected = experts(*(tensor.to(device.lower()) for tensor in (x, ids, weights))).cpu()
    routes = put(ids, device, dtypes.int32), put(weights, device, dtypes.float32)
    y = forward(experts, put(x.T.contiguous(), device).T, *routes)
    assert_same_bits(get(y).bfloat16(), expected)


def test_what_the_layer_cannot_take_is_refused(cpu):
    layer, x = make_layer("CPU"), put(torch.randn(2, 128), "CPU")
    with pytest.raises(TypeError, match="pass a tinygrad Tensor"):
        forward(layer, torch.randn(2, 128))
    with pytest.raises(TypeError, match=r"pass a turnout\.MoE"):
        forward(torch.nn.Identity(), x)
    with pytest.raises(ValueError, match="must share one CUDA or CPU device"):
        forward(layer, Tensor.empty(2, 128, device="PYTHON"))
    with pytest.raises(ValueError, match="would be written to a copy"):
        forward(layer, x, out=put(torch.randn(128, 2), "CPU").T)
    jitted = TinyJit(lambda x: forward(layer, x))
    jitted(x)
    with pytest.raises(RuntimeError, match="between jitted functions"):
        jitted(x)
