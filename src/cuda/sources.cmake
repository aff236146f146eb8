# The back end's sources, for nvcc and for the host emulation alike. The slowest come first.
set(TURNOUT_CUDA_SOURCES
  formats/fp4.cu formats/bytes.cu formats/int4_to_8.cu formats/in_place.cu formats/int4.cu
  formats/int4_symmetric_to_8.cu formats/int4_symmetric.cu formats/strided.cu
  combine.cu convert_rows.cu groups.cu plan.cu prepack.cu quantize_weight.cu route.cu
  small_plan.cu
  backend.cpp decode/launch.cpp gemm/config.cpp gemm/launch.cpp
  input.cpp layer.cpp layout.cpp linear.cpp runtime.cpp strided.cpp)
list(TRANSFORM TURNOUT_CUDA_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
