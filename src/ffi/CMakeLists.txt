# The binding uses only tvm-ffi's C interface, so one file serves every Python and torch, and runs
# with an older tvm-ffi than it was built with.

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
    "import importlib.util as u; print(u.find_spec('tvm_ffi').submodule_search_locations[0])"
  OUTPUT_VARIABLE tvm_ffi_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT tvm_ffi_dir)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no apache-tvm-ffi; install it there, or name "
                      "another interpreter with -DPython_EXECUTABLE")
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(turnout_ffi MODULE ${sources})
if(NOT TURNOUT_EMULATE)
  target_sources(turnout_ffi PRIVATE ../offload/worker.cpp)
endif()
if(TURNOUT_EMULATE OR TARGET turnout_cuda)
  set_property(SOURCE offload.cpp PROPERTY COMPILE_DEFINITIONS TURNOUT_WITH_KERNELS)
endif()
target_include_directories(turnout_ffi SYSTEM PRIVATE ${tvm_ffi_dir}/include)
# No search path is installed for libtvm_ffi.so: importing tvm_ffi has already loaded it.
target_link_libraries(turnout_ffi PRIVATE
  turnout_options ${turnout_objects} ${tvm_ffi_dir}/lib/libtvm_ffi.so)
target_link_options(turnout_ffi PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(turnout_ffi PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

if(SKBUILD)
  install(TARGETS turnout_ffi LIBRARY DESTINATION turnout)
endif()
