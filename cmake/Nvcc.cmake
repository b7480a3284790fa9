# Chooses CMAKE_CUDA_COMPILER and CMAKE_CUDA_ARCHITECTURES, and refuses what could not run.
set(how_to_choose "and set CUDA_HOME to its folder, or CUDACXX to its nvcc.")

if(NOT "$ENV{CUDACXX}" STREQUAL "")
  find_program(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}")
else()  # In Paddle's own order: hints come before PATH.
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATH_SUFFIXES bin
               PATHS /usr/local/cuda NO_CMAKE_ENVIRONMENT_PATH)
endif()
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
if(NOT banner MATCHES "release (([0-9]+)\\.[0-9]+)")
  message(FATAL_ERROR "This Paddle has CUDA, so the kernels need nvcc, and none was found that runs. "
                      "Install the CUDA toolkit, 11.8 or later, ${how_to_choose}")
endif()
set(nvcc "nvcc ${CMAKE_MATCH_1} (${CMAKE_CUDA_COMPILER})")
set(nvcc_major ${CMAKE_MATCH_2})
if(CMAKE_MATCH_1 VERSION_LESS 11.8)
  message(FATAL_ERROR "${nvcc} is too old. Install the CUDA toolkit, 11.8 or later, ${how_to_choose}")
endif()

# A driver runs machine code from any toolkit of its own major version.
execute_process(COMMAND nvidia-smi OUTPUT_VARIABLE banner ERROR_QUIET)
if(FUSED_ROPE_CHECK_DRIVER AND banner MATCHES "CUDA [A-Z ]*Version: *([0-9]+)")
  if(nvcc_major GREATER CMAKE_MATCH_1)
    message(FATAL_ERROR "${nvcc} is too new for the driver, which runs CUDA ${CMAKE_MATCH_1}. Update "
                        "the driver, or install a CUDA ${CMAKE_MATCH_1} toolkit ${how_to_choose} To "
                        "build for another machine, set CMAKE_ARGS=-DFUSED_ROPE_CHECK_DRIVER=OFF.")
  endif()
endif()

execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known "${known}")
list(SORT known COMPARE NATURAL)

set(asked_by "CUDAARCHS or CMAKE_CUDA_ARCHITECTURES names")
if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
elseif(NOT CMAKE_CUDA_ARCHITECTURES)
  set(asked_by "a card of this machine needs")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET RESULT_VARIABLE failed)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  list(REMOVE_DUPLICATES cards)
  string(REPLACE "." "" CMAKE_CUDA_ARCHITECTURES "${cards}")
  if(failed OR NOT cards)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # With PTX, which the driver compiles for later cards.
    foreach(architecture 100 120)
      if(architecture IN_LIST known)
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture}-real)
      endif()
    endforeach()
  endif()
endif()

string(REGEX MATCHALL "[0-9]+" wanted "${CMAKE_CUDA_ARCHITECTURES}")
foreach(architecture ${wanted})
  if(NOT architecture IN_LIST known)
    list(GET known 0 oldest)
    set(age "a newer")
    if(architecture LESS oldest)
      set(age "an older")
    endif()
    message(FATAL_ERROR "${nvcc} cannot compile for sm_${architecture}, which ${asked_by}. Install "
                        "${age} CUDA toolkit, ${how_to_choose} Or set CUDAARCHS to some of: ${known}")
  endif()
endforeach()
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}, by ${nvcc}")
