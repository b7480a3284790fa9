# Finds the Paddle that Python_EXECUTABLE imports. Defines the target Paddle::Paddle, and
# PADDLE_ROOT, PADDLE_VERSION, PADDLE_HAS_CUDA and PADDLE_HAS_SPMD.
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_paddle.py"
                OUTPUT_VARIABLE paddle_facts COMMAND_ERROR_IS_FATAL ANY)
if(NOT paddle_facts)
  message(FATAL_ERROR "${Python_EXECUTABLE} finds no Paddle. Install paddlepaddle or "
                      "paddlepaddle-gpu first, and turn build isolation off: --no-build-isolation "
                      "for uv, --no-isolation for build.")
endif()
list(POP_FRONT paddle_facts PADDLE_ROOT PADDLE_VERSION PADDLE_HAS_CUDA)
message(STATUS "Paddle ${PADDLE_VERSION} (CUDA ${PADDLE_HAS_CUDA}): ${PADDLE_ROOT}")

# The rules need custom SPMD functions, and several mesh axes on one dimension.
file(STRINGS "${PADDLE_ROOT}/include/paddle/phi/api/ext/op_meta_info.h" paddle_spmd_api
     REGEX "SetInferSpmdFn")
set(PADDLE_HAS_SPMD OFF)
if(paddle_spmd_api)
  file(STRINGS "${PADDLE_ROOT}/include/paddle/phi/core/distributed/auto_parallel/dist_attr.h"
       paddle_mapping_api REGEX "multi_dims_mapping")
  if(paddle_mapping_api)
    set(PADDLE_HAS_SPMD ON)
  endif()
endif()

# Which of libphi, libphi_core and libphi_gpu exist depends on the version.
file(GLOB paddle_libraries "${PADDLE_ROOT}/libs/libphi*.so" "${PADDLE_ROOT}/libs/libcommon.so")

add_library(Paddle::Paddle INTERFACE IMPORTED)
target_include_directories(Paddle::Paddle INTERFACE "${PADDLE_ROOT}/include"
                                                    "${PADDLE_ROOT}/include/third_party")
# Without the second, the headers of Paddle 2.6 include a file that its wheel lacks.
target_compile_definitions(Paddle::Paddle INTERFACE PADDLE_NO_PYTHON PADDLE_WITH_CUSTOM_KERNEL)
string(REGEX MATCH "^[0-9]+" paddle_major "${PADDLE_VERSION}")
target_compile_definitions(Paddle::Paddle INTERFACE FUSED_ROPE_PADDLE_MAJOR=${paddle_major})
# Unread. It makes another Paddle in the same folder rebuild everything, whatever its files' dates.
target_compile_definitions(Paddle::Paddle INTERFACE FUSED_ROPE_PADDLE="${PADDLE_VERSION}")
target_link_libraries(Paddle::Paddle INTERFACE ${paddle_libraries})
