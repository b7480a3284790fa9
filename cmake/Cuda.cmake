# Enables CUDA. Sets CMAKE_CUDA_ARCHITECTURES and FUSED_ROPE_CUDA_INCLUDES.
if(NOT "$ENV{CUDACXX}" STREQUAL "")
  find_program(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
else()
  find_program(CMAKE_CUDA_COMPILER nvcc PATHS "$ENV{CUDA_HOME}/bin" /usr/local/cuda/bin)
endif()
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "This Paddle has CUDA, so the kernels need nvcc, which was not found. Install "
                      "the CUDA toolkit, 11.8 or later, and put nvcc on PATH or set CUDACXX to it.")
endif()

if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  list(REMOVE_DUPLICATES cards)
  string(REPLACE "." "" CMAKE_CUDA_ARCHITECTURES "${cards}")
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
endif()
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")

set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # Then the toolkit need not be the one that built Paddle.
enable_language(CUDA)

# CUDA 13 moved Thrust, which Paddle's headers include, into cccl/.
set(FUSED_ROPE_CUDA_INCLUDES ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(TRANSFORM CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES APPEND /cccl OUTPUT_VARIABLE cccl)
list(APPEND FUSED_ROPE_CUDA_INCLUDES ${cccl})
