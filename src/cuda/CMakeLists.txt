include(CheckCompilerFlag)
include(sources.cmake)
include(targets.cmake)
find_package(CUDAToolkit REQUIRED)

set(CMAKE_CUDA_ARCHITECTURES OFF)  # They differ from file to file.

if(TURNOUT_STRICT)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER
    sh ${PROJECT_SOURCE_DIR}/cmake/refuse_serialized_wgmma.sh)
endif()

add_library(turnout_cuda OBJECT ${TURNOUT_CUDA_SOURCES})
target_link_libraries(turnout_cuda PRIVATE turnout_options CUDA::cudart_static)
# Only an explicit fmaf fuses, so that every width and schedule rounds alike.
target_compile_options(turnout_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>"
  # The note on an ABI change in GCC 4.6, for parameters that hold a tensor map.
  "$<$<COMPILE_LANGUAGE:CXX>:-Wno-psabi>")
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know that nvcc has C++20.
  target_compile_options(turnout_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>")
endif()

# nvcc 13.0's default inference of memory spaces may never end on the GEMM. Its other algorithm
# ends, and leaves no generic load or store.
set(other_inference "-Xcicc=--Xopt,-mem-space-alg=1")
check_compiler_flag(CUDA ${other_inference} TURNOUT_HAS_OTHER_INFERENCE)
if(TURNOUT_HAS_OTHER_INFERENCE)
  target_compile_options(turnout_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${other_inference}>")
endif()
