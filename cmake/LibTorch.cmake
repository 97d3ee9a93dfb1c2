# Defines the target `libtorch` from TORCH_ROOT: the `torch` package's folder, or an unpacked
# LibTorch. find_package(Torch) is avoided, since a CUDA wheel makes it demand a CUDA toolkit.
set(TORCH_ROOT "" CACHE PATH "Folder that holds LibTorch's include/ and lib/")
if(NOT EXISTS "${TORCH_ROOT}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "No lib/libtorch_cpu.so in TORCH_ROOT='${TORCH_ROOT}'. Run `make`, or point "
                      "TORCH_ROOT at the torch package's folder or at an unpacked LibTorch.")
endif()

file(STRINGS "${TORCH_ROOT}/share/cmake/Torch/TorchConfigVersion.cmake" torch_version
     REGEX "set\\(PACKAGE_VERSION \"" LIMIT_COUNT 1)
string(REGEX MATCH "[0-9]+\\.[0-9]+" torch_version "${torch_version}")
if(torch_version VERSION_LESS 2.8)
  message(FATAL_ERROR "LibTorch ${torch_version} at ${TORCH_ROOT} is too old: 2.8 or later is needed.")
elseif(torch_version VERSION_LESS 2.11 OR torch_version VERSION_GREATER 2.16)
  message(WARNING "LibTorch ${torch_version} is untested; 2.11 to 2.16 are tested.")
endif()

file(STRINGS "${TORCH_ROOT}/lib/libc10.so" new_abi_symbol REGEX "__cxx11" LIMIT_COUNT 1)
if(NOT new_abi_symbol)
  message(FATAL_ERROR "LibTorch at ${TORCH_ROOT} uses the pre-C++11 ABI, and cannot be linked with "
                      "the system's libraries. Use a cxx11-ABI build.")
endif()

# The wheel also ships fmt/ and google/, which would shadow the system's. Expose only its own.
string(SHA1 torch_id "${TORCH_ROOT}${torch_version}")
set(torch_headers "${CMAKE_BINARY_DIR}/torch-include/${torch_id}")
file(MAKE_DIRECTORY "${torch_headers}")
foreach(folder ATen c10 caffe2 torch)
  file(CREATE_LINK "${TORCH_ROOT}/include/${folder}" "${torch_headers}/${folder}" SYMBOLIC)
endforeach()

add_library(libtorch INTERFACE)
target_include_directories(libtorch SYSTEM INTERFACE "${torch_headers}")
# LibTorch happens to export parts of libstdc++, which another build of it may not. So that is first.
target_link_libraries(libtorch INTERFACE -lstdc++ "${TORCH_ROOT}/lib/libtorch_cpu.so"
                                         "${TORCH_ROOT}/lib/libc10.so")
