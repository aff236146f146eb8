# The tile layer's test kernels and examples for the emulated GPU, which conftest.py opens.

add_library(turnout_tile_kernels MODULE)
turnout_add_emulated_sources(turnout_tile_kernels emulated.cu)
target_include_directories(turnout_tile_kernels PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(turnout_tile_kernels PRIVATE turnout_machine ${CMAKE_DL_LIBS})
set_target_properties(turnout_tile_kernels PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
