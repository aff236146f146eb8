# The plugin for llama.cpp. It takes only headers from TURNOUT_LLAMA_CPP: ggml's functions are those
# of the program that loads it.

cmake_path(ABSOLUTE_PATH TURNOUT_LLAMA_CPP BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE tree)
set(ggml ${tree}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "${tree} has no ggml/src/ggml-backend-impl.h; name llama.cpp's source tree")
endif()

file(STRINGS ${ggml}/CMakeLists.txt lines REGEX "^set\\(GGML_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" numbers "${lines}")
list(JOIN numbers . ggml_version)
if(EXISTS ${tree}/.git)
  execute_process(COMMAND git rev-parse HEAD WORKING_DIRECTORY ${tree}
    OUTPUT_VARIABLE ggml_commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()

add_library(turnout_ggml MODULE expert_block.cpp graph.cpp plugin.cpp weights.cpp)
target_include_directories(turnout_ggml SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
set_property(SOURCE plugin.cpp PROPERTY COMPILE_DEFINITIONS
  "TURNOUT_GGML_VERSION=\"${ggml_version}\"" "TURNOUT_GGML_COMMIT=\"${ggml_commit}\"")
target_link_libraries(turnout_ggml PRIVATE turnout_options ${turnout_objects})
target_link_options(turnout_ggml PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(turnout_ggml PROPERTIES
  OUTPUT_NAME ggml-turnout LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
