cmake_minimum_required(VERSION 3.25)
project(turnout_example LANGUAGES CXX)

find_package(turnout 0.1 REQUIRED)

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE turnout::turnout)
