include(sources.cmake)
find_package(CUDAToolkit REQUIRED)

if(TURNOUT_STRICT)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER
    sh ${PROJECT_SOURCE_DIR}/cmake/refuse_serialized_wgmma.sh)
endif()

add_library(turnout_cuda OBJECT ${TURNOUT_CUDA_SOURCES})
target_link_libraries(turnout_cuda PRIVATE turnout_options CUDA::cudart_static)
# Only an explicit fmaf fuses, so that every width and schedule rounds alike.
target_compile_options(turnout_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>")
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It does not know that nvcc has C++20.
  target_compile_options(turnout_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>")
endif()
