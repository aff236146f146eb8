# An unpatched llama.cpp, and programs that run it. Nothing is optimized, so that it builds quickly.
cmake_minimum_required(VERSION 3.25)
project(turnout_ggml_tests LANGUAGES C CXX)

set(CMAKE_BUILD_TYPE Unoptimized)  # Without a type, llama.cpp would choose Release.
set(BUILD_SHARED_LIBS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
option(GGML_LLAMAFILE "" OFF)
option(LLAMA_ALL_WARNINGS "" OFF)
add_subdirectory(${LLAMA_CPP} llama.cpp EXCLUDE_FROM_ALL)
target_precompile_headers(llama PRIVATE <algorithm> <functional> <map> <memory> <set> <sstream>
  <string> <unordered_map> <vector>)

add_executable(run_model run_model.cpp)
target_include_directories(run_model PRIVATE ${LLAMA_CPP}/ggml/src)
target_link_libraries(run_model PRIVATE llama)

add_library(other_ggml MODULE other_ggml.cpp)

# ggml's own comparison of a back end with its CPU's, which is too slow for every change.
add_executable(test-backend-ops EXCLUDE_FROM_ALL ${LLAMA_CPP}/tests/test-backend-ops.cpp)
target_include_directories(test-backend-ops PRIVATE ${LLAMA_CPP}/ggml/src)
target_link_libraries(test-backend-ops PRIVATE ggml)
