"""Gathers tokens by expert on a Vulkan device: Turnout's plan, then a shader of your own.

Both go into one command buffer, and the host never sees the plan.

    pip install 'turnout[vulkan]'
    python examples/vulkan_gather.py
"""

import slangpy
import torch

import turnout
import turnout.vulkan

TOKENS, TOP_K, EXPERTS, HIDDEN = 300, 4, 60, 64

GATHER = """
[shader("compute")]
[numthreads(64, 1, 1)]
void gather(uniform StructuredBuffer<float> x, uniform StructuredBuffer<int> packed_token,
            uniform RWStructuredBuffer<float> rows, uniform uint hidden,
            uint3 thread: SV_DispatchThreadID) {
  if (thread.x >= hidden) return;
  let token = packed_token[thread.y];
  float value = 0;  // Rows that no route uses have token -1.
  if (token >= 0) value = x[token * hidden + thread.x];
  rows[thread.y * hidden + thread.x] = value;
}
"""


def main() -> None:
    # The two options keep CUDA usable in the same process; see docs/vulkan.md.
    device = slangpy.Device(
        type=slangpy.DeviceType.vulkan, enable_ray_tracing=False, enable_cuda_launch_from_gfx=False
    )
    module = device.load_module_from_source("gather", GATHER)
    program = device.link_program([module], [module.entry_point("gather")])
    gather = device.create_compute_kernel(program)

    x = torch.randn(TOKENS, HIDDEN)
    ids, _ = turnout.route(torch.randn(TOKENS, EXPERTS), TOP_K)
    usage = slangpy.BufferUsage.shader_resource | slangpy.BufferUsage.unordered_access
    x_buffer = device.create_buffer(data=x.numpy(), usage=usage)
    ids_buffer = device.create_buffer(data=ids.numpy(), usage=usage)
    rows = device.create_buffer(size=TOP_K * x.nbytes, usage=usage)

    encoder = device.create_command_encoder()
    plan = turnout.vulkan.plan(ids_buffer, EXPERTS, shape=ids.shape, encoder=encoder)
    gather.dispatch(
        [HIDDEN, TOKENS * TOP_K, 1],
        command_encoder=encoder,
        x=x_buffer,
        packed_token=plan.packed_token,
        rows=rows,
        hidden=HIDDEN,
    )
    device.submit_command_buffer(encoder.finish())

    gathered = torch.tensor(rows.to_numpy().view("float32")).view(-1, HIDDEN)
    expected = x[ids.flatten().argsort(stable=True) // TOP_K]
    right = int((gathered == expected).all(-1).sum())
    print(f"{device.info.adapter_name}: {right} of {len(expected)} rows equal a stable sort's")
    raise SystemExit(right != len(expected))


if __name__ == "__main__":
    main()
