# Enables CUDA. Sets FUSED_ROPE_CUDA_INCLUDES.
include("${CMAKE_CURRENT_LIST_DIR}/Nvcc.cmake")

set(CMAKE_CUDA_RUNTIME_LIBRARY Static)  # Then the toolkit need not be the one that built Paddle.
enable_language(CUDA)

# CUDA 13 moved Thrust, which Paddle's headers include, into cccl/.
set(FUSED_ROPE_CUDA_INCLUDES ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
list(TRANSFORM CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES APPEND /cccl OUTPUT_VARIABLE cccl)
list(APPEND FUSED_ROPE_CUDA_INCLUDES ${cccl})
