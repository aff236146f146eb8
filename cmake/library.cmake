# The shared library turnout::turnout, the headers turnout::tile, and what find_package(turnout) reads.

include(CMakePackageConfigHelpers)

add_library(turnout SHARED)
add_library(turnout::turnout ALIAS turnout)
target_link_libraries(turnout PRIVATE turnout_options ${turnout_objects})
target_compile_features(turnout PUBLIC cxx_std_20)
target_include_directories(turnout PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# The static CUDA runtime must not be seen by a program that has its own.
target_link_options(turnout PRIVATE LINKER:--exclude-libs,ALL)
# The API passes plain structs, which a minor release may extend: sources stay compatible, binaries
# need a rebuild.
set_target_properties(turnout PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

add_library(turnout_tile INTERFACE)
add_library(turnout::tile ALIAS turnout_tile)
set_target_properties(turnout_tile PROPERTIES EXPORT_NAME tile)
target_include_directories(turnout_tile INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/turnout)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/turnout-config-version.cmake
  COMPATIBILITY AnyNewerVersion)
install(TARGETS turnout turnout_tile EXPORT turnout)
install(EXPORT turnout NAMESPACE turnout:: FILE turnout-config.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/turnout-config-version.cmake DESTINATION ${package_dir})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/turnout TYPE INCLUDE)
