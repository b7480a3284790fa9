cmake_minimum_required(VERSION 3.24)
project(fused_rope_paddle LANGUAGES CXX)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
include(cmake/Paddle.cmake)

option(FUSED_ROPE_COMPILE_CUDA "Compile the CUDA code even for a Paddle that cannot load it" OFF)
option(FUSED_ROPE_CHECK_DRIVER "Refuse an nvcc that is too new for this machine's driver" ON)
option(FUSED_ROPE_SANITIZE "Build the C++ with AddressSanitizer and UBSan" OFF)
option(FUSED_ROPE_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
if(NOT CMAKE_CXX_STANDARD)
  set(CMAKE_CXX_STANDARD 17)
  if(CMAKE_CXX_FLAGS MATCHES ".*-std=(c|gnu)\\+\\+(2[0-9])")  # Else CMake's own flag would beat it.
    set(CMAKE_CXX_STANDARD ${CMAKE_MATCH_2})
  endif()
elseif(CMAKE_CXX_STANDARD MATCHES "^(98|11|14)$")
  message(FATAL_ERROR "CMAKE_CXX_STANDARD must be 17 or later, got ${CMAKE_CXX_STANDARD}")
endif()
if(NOT CMAKE_CUDA_STANDARD)  # The kernels include no header of Paddle's, and nvcc 11 has no C++20.
  set(CMAKE_CUDA_STANDARD 17)
endif()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${FUSED_ROPE_WERROR})
set(CMAKE_INSTALL_RPATH "$ORIGIN")  # Paddle's own libraries are loaded before ours.
include_directories(.)
add_link_options(LINKER:-z,now)  # A symbol that Paddle lacks then fails the import, and no later call.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
if(FUSED_ROPE_SANITIZE)  # Without vptr, which needs type information that Paddle does not export.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1>")
  add_link_options(${sanitizers})
endif()

if(PADDLE_HAS_CUDA OR FUSED_ROPE_COMPILE_CUDA)
  include(cmake/Cuda.cmake)
endif()

# Kernels know nothing of Paddle.
file(GLOB cpu_sources CONFIGURE_DEPENDS custom_ops/kernels/cpu/*.cc)
add_library(kernels STATIC ${cpu_sources})
target_link_libraries(kernels PUBLIC Threads::Threads)
# Without contraction every CPU gives the same bits. The other two let loops with rint vectorise.
target_compile_options(kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-fno-trapping-math>")

# The ops and their rules need no Python, so that C++ inference can use them too.
file(GLOB op_sources CONFIGURE_DEPENDS
  custom_ops/compat/*.cc custom_ops/core/*.cc custom_ops/ops/*.cc)
add_library(fused_rope SHARED ${op_sources} custom_ops/named_op.cc)
target_link_libraries(fused_rope PRIVATE kernels PUBLIC Paddle::Paddle)
target_precompile_headers(fused_rope PRIVATE custom_ops/core/op.h)  # Half of each file's time.

if(PADDLE_HAS_SPMD)
  target_sources(fused_rope PRIVATE spmd_rules/mapping.cc spmd_rules/rules.cc)
  target_compile_definitions(fused_rope PUBLIC FUSED_ROPE_WITH_SPMD)
endif()

if(CMAKE_CUDA_COMPILER_LOADED)
  file(GLOB cuda_sources CONFIGURE_DEPENDS custom_ops/kernels/cuda/*.cu custom_ops/kernels/plan/*.cc)
  target_sources(kernels PRIVATE ${cuda_sources})
  # Only here: with this defined, Paddle's other headers ask for those of cuDNN and cuBLAS.
  set_source_files_properties(custom_ops/core/device.cc
    PROPERTIES COMPILE_DEFINITIONS PADDLE_WITH_CUDA SKIP_PRECOMPILE_HEADERS ON)
  target_include_directories(fused_rope SYSTEM PRIVATE ${FUSED_ROPE_CUDA_INCLUDES})
endif()

# It offers the ops to Paddle as it loads. Python must choose when, so it does without this one.
add_library(fused_rope_ops SHARED custom_ops/load_named_ops.cc)
target_link_libraries(fused_rope_ops PRIVATE fused_rope)

Python_add_library(_native MODULE WITH_SOABI  # Paddle ships pybind11.
  custom_ops/compat/eager/recording.cc
  custom_ops/compat/eager/registry.cc
  custom_ops/python/module.cc)
target_link_libraries(_native PRIVATE fused_rope "${PADDLE_ROOT}/base/libpaddle.so")
set_target_properties(_native PROPERTIES CXX_VISIBILITY_PRESET hidden)

configure_file(cmake/build_info.json.in build_info.json)
install(TARGETS fused_rope fused_rope_ops _native LIBRARY DESTINATION .)
install(FILES "${CMAKE_BINARY_DIR}/build_info.json" DESTINATION .)
