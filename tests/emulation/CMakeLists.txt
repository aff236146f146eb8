# The CUDA back end, compiled by the host compiler against an emulated GPU.

# Comes first among a target's libraries, so that its headers hide those of tile/ptx.
add_library(turnout_emulation_options INTERFACE)
target_include_directories(turnout_emulation_options INTERFACE include .)
target_compile_options(turnout_emulation_options INTERFACE
  -ffp-contract=off -fno-strict-aliasing -Wno-unknown-pragmas -Wno-psabi)

file(GLOB machine_sources CONFIGURE_DEPENDS machine/*.cpp)
add_library(turnout_machine OBJECT ${machine_sources})
target_link_libraries(turnout_machine PRIVATE turnout_emulation_options turnout_options)
target_compile_options(turnout_machine PRIVATE -O2)
set_source_files_properties(machine/tensor_core.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-fopenmp-simd;-fno-trapping-math")

# Adds CUDA sources to a target. Higher optimization would cost more time than it saves.
function(turnout_add_emulated_sources target)
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  target_sources(${target} PRIVATE ${ARGN})
  target_link_libraries(${target} PRIVATE turnout_emulation_options turnout_options)
  target_compile_options(${target} PRIVATE
    $<IF:$<BOOL:${TURNOUT_SANITIZE}>,-Og,-O1>
    "SHELL:-include ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/include/cuda_runtime.h")
endfunction()

include(${PROJECT_SOURCE_DIR}/src/cuda/sources.cmake)
add_library(turnout_emulated OBJECT)
turnout_add_emulated_sources(turnout_emulated ${TURNOUT_CUDA_SOURCES})
target_link_libraries(turnout_emulated INTERFACE $<TARGET_OBJECTS:turnout_machine> ${CMAKE_DL_LIBS})
add_dependencies(turnout_emulated turnout_machine)

# The programs that test the emulation itself.
function(turnout_add_emulated_program name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cu ${folder}/*.cpp)
  add_executable(${name})
  turnout_add_emulated_sources(${name} ${sources} ${PROJECT_SOURCE_DIR}/src/cuda/common/runtime.cpp)
  target_link_libraries(${name} PRIVATE turnout_machine ${CMAKE_DL_LIBS})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endfunction()

turnout_add_emulated_program(turnout_probe probe)
turnout_add_emulated_program(turnout_mistakes mistakes)

# The same probe for a real GPU, built only on request.
find_program(TURNOUT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin)
if(TURNOUT_NVCC)
  file(GLOB probe_sources CONFIGURE_DEPENDS probe/*.cu probe/*.cpp)
  add_custom_target(turnout_gpu_probe VERBATIM
    COMMAND ${TURNOUT_NVCC} -std=c++20 -O2 -fmad=false --expt-relaxed-constexpr
      -gencode=arch=compute_90a,code=sm_90a
      -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src
      ${probe_sources} ${PROJECT_SOURCE_DIR}/src/cuda/common/runtime.cpp
      -o ${PROJECT_BINARY_DIR}/turnout_probe_on_gpu)
endif()
