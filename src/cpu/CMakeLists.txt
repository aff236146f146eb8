# The CPU back end. No file is compiled with instruction-set flags: see simd/prelude.h.
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(turnout_cpu OBJECT ${sources} isa/portable.cpp)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  target_sources(turnout_cpu PRIVATE
    isa/avx2.cpp isa/avx_vnni.cpp isa/avx512.cpp isa/amx.cpp isa/amx_permission.cpp)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_sources(turnout_cpu PRIVATE isa/neon.cpp)
endif()

# A multiply and an add must round alike in every tile shape, so only explicit ones are fused.
# Without traps to preserve, loops that select between floats can be vectorized.
target_compile_options(turnout_cpu PRIVATE -ffp-contract=off -fno-trapping-math)
target_link_libraries(turnout_cpu PRIVATE turnout_options PUBLIC OpenMP::OpenMP_CXX)
