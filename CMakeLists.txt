cmake_minimum_required(VERSION 3.25)
project(turnout VERSION 0.1.0 DESCRIPTION "The MoE layer on quantized weights" LANGUAGES CXX)

set(TURNOUT_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO for the GPUs at hand")
set_property(CACHE TURNOUT_CUDA PROPERTY STRINGS AUTO ON OFF)
option(TURNOUT_PYTHON "Build the Python binding" OFF)
option(TURNOUT_STRICT "Fail the build on warnings" OFF)
option(TURNOUT_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(TURNOUT_EMULATE "For tests: run the CUDA kernels on the host, for CPU tensors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
endif()

include(GNUInstallDirs)
include(cmake/options.cmake)

# The API and the back ends are object libraries, linked whole into each product. The binding is
# therefore one file, and two builds of it can be loaded side by side.
add_subdirectory(src/api)
if(TURNOUT_EMULATE)
  add_subdirectory(tests/emulation)
  add_subdirectory(tests/tile)
  set(turnout_objects turnout_api turnout_emulated)
else()
  add_subdirectory(src/cpu)
  set(turnout_objects turnout_api turnout_cpu)
  include(cmake/find_cuda.cmake)
  if(turnout_why_no_cuda)
    set_property(SOURCE src/api/dispatch.cpp TARGET_DIRECTORY turnout_api
      PROPERTY COMPILE_DEFINITIONS "TURNOUT_WHY_NO_CUDA=\"${turnout_why_no_cuda}\"")
  else()
    add_subdirectory(src/cuda)
    list(APPEND turnout_objects turnout_cuda)
    target_compile_definitions(turnout_api PRIVATE TURNOUT_WITH_CUDA)
  endif()
endif()

if(TURNOUT_PYTHON)
  add_subdirectory(src/ffi)
endif()
# A wheel holds the binding and the tile layer, with the two headers that describe.h needs.
if(SKBUILD)
  install(DIRECTORY include/turnout/tile DESTINATION turnout/include/turnout)
  install(FILES include/turnout/error.h include/turnout/export.h DESTINATION turnout/include/turnout)
else()
  include(cmake/library.cmake)
endif()
