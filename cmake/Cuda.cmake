# Builds the CUDA module beside the program, if nvcc, a CUDA LibTorch and NCCL are all there. Nothing
# else in the project depends on them.
option(BITFLOCK_CUDA "Build the CUDA module where that is possible" ON)
set(BITFLOCK_GPUS "75;80;90;100;120" CACHE STRING "The last that nvcc knows also serves later GPUs")

macro(go_without_cuda reason)
  message(STATUS "Building without CUDA support: ${reason}")
  return()
endmacro()

if(NOT BITFLOCK_CUDA)
  go_without_cuda("BITFLOCK_CUDA is off")
endif()
if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cuda.so")
  go_without_cuda("LibTorch is a CPU build")
endif()
find_program(nvcc nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin NO_CACHE)
if(NOT nvcc)
  go_without_cuda("nvcc is not found")
endif()
execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE nvcc_banner)
if(NOT nvcc_banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 12)
  go_without_cuda("nvcc 12 or later is needed")
endif()

file(REAL_PATH "${nvcc}" toolkit)
cmake_path(SET toolkit NORMALIZE "${toolkit}/../..")
find_path(cuda_headers cuda_runtime_api.h NO_CACHE
          HINTS "${toolkit}/include" "${toolkit}/targets/${CMAKE_SYSTEM_PROCESSOR}-linux/include")
find_library(cuda_runtime cudart HINTS "${toolkit}/lib64" "${toolkit}/lib" NO_CACHE)
# The wheel's NCCL comes first, since LibTorch loads that one.
cmake_path(SET wheel_nccl NORMALIZE "${TORCH_ROOT}/../nvidia/nccl")
find_path(nccl_headers nccl.h HINTS "${wheel_nccl}/include" "${toolkit}/include" NO_CACHE)
find_library(nccl NAMES libnccl.so.2 HINTS "${wheel_nccl}/lib" "${toolkit}/lib64" NO_CACHE)
if(NOT (cuda_headers AND cuda_runtime AND nccl_headers AND nccl))
  go_without_cuda("the CUDA runtime or NCCL is not found")
endif()

# Without -fmad=false a kernel could round otherwise than the CPU does. A test reads the
# uncompressed code.
set(nvcc_flags -std=c++20 -O3 -fmad=false --expt-relaxed-constexpr --no-compress
               -Xcompiler=-fPIC,-Wall,-Wextra -ccbin "${CMAKE_CXX_COMPILER}" "-I${PROJECT_SOURCE_DIR}")
execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known_gpus)
foreach(architecture IN LISTS BITFLOCK_GPUS)
  if(known_gpus MATCHES "sm_${architecture}\n")
    list(APPEND nvcc_flags "-gencode=arch=compute_${architecture},code=sm_${architecture}")
    set(latest ${architecture})
  endif()
endforeach()
list(APPEND nvcc_flags "-gencode=arch=compute_${latest},code=compute_${latest}")
if(BITFLOCK_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()
set(launch_source "${PROJECT_SOURCE_DIR}/bitflock/kernels/gpu/launch.cu")
add_custom_command(
  OUTPUT launch.o
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} "${nvcc}" ${nvcc_flags} -MD -MF launch.d -c "${launch_source}" -o launch.o
  DEPENDS "${launch_source}"
  DEPFILE launch.d
  COMMENT "Building the CUDA kernels"
  VERBATIM)

add_library(bitflock_cuda MODULE bitflock/device/cuda/cuda_gpu.cpp
                                 bitflock/fleet/nccl/nccl_channel.cpp launch.o)
target_include_directories(bitflock_cuda PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(bitflock_cuda SYSTEM PRIVATE "${nccl_headers}" "${cuda_headers}")
# No symbol of libtorch_cuda is named here: loading it is what registers its operators.
target_link_options(bitflock_cuda PRIVATE LINKER:--no-as-needed LINKER:--no-undefined)
target_link_libraries(
  bitflock_cuda PRIVATE libtorch "${TORCH_ROOT}/lib/libtorch_cuda.so"
                        "${TORCH_ROOT}/lib/libc10_cuda.so" "${nccl}" "${cuda_runtime}" fmt::fmt
                        ${CMAKE_DL_LIBS})
message(STATUS "Building with CUDA support, by ${nvcc}")
