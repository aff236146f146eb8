file(GLOB sources CONFIGURE_DEPENDS *.cpp ${PROJECT_SOURCE_DIR}/src/core/*.cpp)
add_library(turnout_api OBJECT ${sources})
target_link_libraries(turnout_api PRIVATE turnout_options)
target_compile_definitions(turnout_api PRIVATE TURNOUT_VERSION="${PROJECT_VERSION}")
