cmake_minimum_required(VERSION 3.24)
project(steelblocks LANGUAGES CXX)

# Each part has a build folder of its own, so that a CUDA toolkit that does not work cannot cost the CPU kernels.
set(STEELBLOCKS_PART cpu CACHE STRING "What to build: cpu or cuda")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT CMAKE_LIBRARY_OUTPUT_DIRECTORY)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/steelblocks)
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_hint OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(pybind11 CONFIG REQUIRED HINTS ${pybind11_hint})

# A Python module of the kernels in the given sources, which register themselves with csrc/module.cpp.
function(add_kernel_module name)
  add_library(${name} MODULE ${PROJECT_SOURCE_DIR}/csrc/module.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE pybind11::module)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
  target_compile_definitions(${name} PRIVATE SB_MODULE=${name})
  set_target_properties(${name} PROPERTIES PREFIX "" SUFFIX ".${Python_SOABI}.so")
endfunction()

if(STEELBLOCKS_PART STREQUAL cuda)
  add_subdirectory(csrc/cuda)
  return()
endif()

# One source, one module for each instruction set. Separate modules cannot share an inline function by accident.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(STEELBLOCKS_ISAS baseline avx2 avx512 CACHE STRING "Instruction sets to build")
else()
  set(STEELBLOCKS_ISAS baseline CACHE STRING "Instruction sets to build")
endif()
set(flags_avx2 -mavx2 -mfma)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512vl -mavx512bw -mavx512dq)

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
foreach(isa ${STEELBLOCKS_ISAS})
  add_kernel_module(_cpu_${isa} ${cpu_sources})
  target_compile_options(_cpu_${isa} PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno ${flags_${isa}})
endforeach()
