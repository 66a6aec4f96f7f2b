cmake_minimum_required(VERSION 3.18)
project(densekit LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# Each instruction set gets a module of its own. Linked into one, the builds would share inline
# functions, and the portable build could end up calling an AVX-512 copy.
function(add_build name)
  nanobind_add_module(_${name} NOMINSIZE src/densekit/_native/cpu/module.cpp)
  target_compile_features(_${name} PRIVATE cxx_std_17)
  target_include_directories(_${name} PRIVATE src/densekit/_native)
  target_compile_definitions(_${name} PRIVATE DK_MODULE=_${name})
  target_compile_options(_${name} PRIVATE -O3 -fno-math-errno -ffp-contract=fast ${ARGN})
  target_link_libraries(_${name} PRIVATE Threads::Threads)
  install(TARGETS _${name} LIBRARY DESTINATION densekit/_engines/cpu)
endfunction()

find_package(Threads REQUIRED)
add_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_build(avx2 -mavx2 -mfma -mbmi)
  add_build(avx512 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mbmi -mprefer-vector-width=512)
endif()
