"""`turnout.plan` as a Vulkan compute shader. slangpy is imported by the first call of `plan`."""

from turnout.vulkan._plan import BufferPlan, plan, shader_path

__all__ = ["BufferPlan", "plan", "shader_path"]
