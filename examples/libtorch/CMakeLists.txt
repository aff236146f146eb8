cmake_minimum_required(VERSION 3.25)
project(turnout_libtorch_example LANGUAGES CXX)

find_package(turnout 0.1 REQUIRED)
find_package(Torch REQUIRED)

add_executable(torch_moe moe.cpp)
target_link_libraries(torch_moe PRIVATE turnout::turnout torch)
if(TARGET torch_cuda)
  target_compile_definitions(torch_moe PRIVATE WITH_CUDA)
  # The linker may find the CUDA toolkit's NCCL, which can be older than the one that torch loads.
  target_link_options(torch_moe PRIVATE LINKER:--allow-shlib-undefined)
endif()
