# The back end's sources, for nvcc and for the host emulation alike. The slowest come first.
file(GLOB instances CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*/instances/*.cu)
file(GLOB_RECURSE TURNOUT_CUDA_SOURCES CONFIGURE_DEPENDS
  ${CMAKE_CURRENT_LIST_DIR}/*.cu ${CMAKE_CURRENT_LIST_DIR}/*.cpp
  ${PROJECT_SOURCE_DIR}/src/offload/*.cu)
list(PREPEND TURNOUT_CUDA_SOURCES ${instances})
list(REMOVE_DUPLICATES TURNOUT_CUDA_SOURCES)
