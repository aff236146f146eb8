# The example and the checks of turnout/torch.h in one project, since finding torch is slow.
cmake_minimum_required(VERSION 3.25)
project(turnout_libtorch_checks LANGUAGES CXX)

set(CMAKE_FIND_PACKAGE_TARGETS_GLOBAL ON)
add_subdirectory(../../../examples/libtorch example)

add_executable(views views.cpp)
target_link_libraries(views PRIVATE turnout::turnout torch)
target_link_options(views PRIVATE $<TARGET_PROPERTY:torch_moe,LINK_OPTIONS>)
