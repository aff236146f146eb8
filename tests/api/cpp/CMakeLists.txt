cmake_minimum_required(VERSION 3.25)
project(turnout_api_checks LANGUAGES CXX)

find_package(turnout REQUIRED)

add_executable(checks checks.cpp)
target_link_libraries(checks PRIVATE turnout::turnout)
