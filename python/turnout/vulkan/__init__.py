"""`turnout.plan` as a Vulkan compute shader. slangpy is imported by the first call of `plan`."""

from turnout.vulkan._passes import BufferPlan, shader_path
from turnout.vulkan._plan import plan

__all__ = ["BufferPlan", "plan", "shader_path"]
