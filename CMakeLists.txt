cmake_minimum_required(VERSION 3.22)
project(bitflock VERSION 0.2.0 LANGUAGES CXX)

option(BITFLOCK_TESTS "Build the unit tests" ON)

include(cmake/Flags.cmake)
include(cmake/QuickBuild.cmake)
include(cmake/LibTorch.cmake)
find_package(Threads REQUIRED)
find_package(Protobuf REQUIRED)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(TIFF REQUIRED)
find_package(ZLIB REQUIRED)
find_package(pugixml REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(CLI11 REQUIRED)
find_path(FLATBUFFERS_HEADERS flatbuffers/flatbuffers.h REQUIRED)
find_library(HIGHWAY_LIBRARY hwy REQUIRED)
find_library(WEBP_LIBRARY webp REQUIRED)
find_library(ZIP_LIBRARY zip REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_library(UTF8PROC_LIBRARY utf8proc REQUIRED)
include(cmake/OnnxSchema.cmake)

# The folders that need no LibTorch.
file(GLOB core_sources CONFIGURE_DEPENDS bitflock/base/*.cpp bitflock/kernels/*.cpp)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  file(GLOB avx512_sources CONFIGURE_DEPENDS bitflock/kernels/avx512/*.cpp)
endif()
add_library(bitflock_core STATIC ${avx512_sources} ${core_sources})
target_include_directories(bitflock_core PUBLIC "${PROJECT_SOURCE_DIR}")
target_compile_definitions(bitflock_core PUBLIC BITFLOCK_VERSION="${PROJECT_VERSION}")
target_link_libraries(bitflock_core PUBLIC fmt::fmt "${HIGHWAY_LIBRARY}" "${XXHASH_LIBRARY}"
                                           "${UTF8PROC_LIBRARY}" nlohmann_json::nlohmann_json)
file(GLOB base_sources bitflock/base/*.cpp)
unite_by_folder(bitflock_core ${base_sources})
file(GLOB kernel_sources bitflock/kernels/*.cpp)
set_source_files_properties(${kernel_sources} ${avx512_sources} PROPERTIES COMPILE_OPTIONS -O3)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS bitflock/*.cpp)
list(FILTER library_sources EXCLUDE REGEX "/bitflock/(base|kernels|kernels/avx512|cli|device/cuda|fleet/nccl)/[^/]*$")
add_library(bitflock_dependencies INTERFACE)
target_link_libraries(
  bitflock_dependencies
  INTERFACE bitflock_core libtorch Threads::Threads ${CMAKE_DL_LIBS} onnx_schema
            JPEG::JPEG PNG::PNG TIFF::TIFF ZLIB::ZLIB
            "${WEBP_LIBRARY}" "${ZIP_LIBRARY}" pugixml::pugixml ${YAML_CPP_LIBRARIES})

# These folders spend next to none of a run's time, and compile twice as fast with -O1.
set(wiring "/bitflock/(graph|passes|targets(/litert)?|zoo|tasks(/classify|/codec|/distill)?|workspace|stages|run|report|commands)/[^/]*$")
set(wiring_sources ${library_sources})
list(FILTER wiring_sources INCLUDE REGEX "${wiring}")
list(FILTER library_sources EXCLUDE REGEX "${wiring}")

add_library(bitflock_computing OBJECT ${library_sources})
unite_by_folder(bitflock_computing ${library_sources})
target_link_libraries(bitflock_computing PRIVATE bitflock_dependencies)
target_precompile_headers(
  bitflock_computing PRIVATE <ATen/core/Tensor.h> <ATen/TensorOperators.h> <fmt/format.h>
  <fmt/ranges.h> <nlohmann/json.hpp> <filesystem> <future> <map> <set> <span> <variant>)

protobuf_generate_cpp(event_source event_header bitflock/report/tensorboard.proto)
set(script_file bitflock/targets/outside_runtime.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${script_file})
file(READ ${script_file} script)
file(CONFIGURE OUTPUT outside_runtime_script.h @ONLY
     CONTENT "inline constexpr const char* kOutsideRuntimeScript = R\"py(@script@)py\";\n")
add_library(bitflock_library STATIC $<TARGET_OBJECTS:bitflock_computing> ${wiring_sources}
                                    ${event_source})
unite_by_folder(bitflock_library ${wiring_sources})
# -O2 implies the second, and GCC refuses a precompiled header that differs in it.
target_compile_options(bitflock_library PRIVATE -O1 $<$<BOOL:${avx512_sources}>:-mvzeroupper>)
target_include_directories(bitflock_library SYSTEM PRIVATE "${PROJECT_BINARY_DIR}"
                                                           "${FLATBUFFERS_HEADERS}")
target_link_libraries(bitflock_library PUBLIC bitflock_dependencies)
target_precompile_headers(bitflock_library REUSE_FROM bitflock_computing)

file(GLOB cli_sources CONFIGURE_DEPENDS bitflock/cli/*.cpp)
add_executable(bitflock ${cli_sources})
unite_by_folder(bitflock ${cli_sources})
target_compile_options(bitflock PRIVATE -O1)
target_link_libraries(bitflock PRIVATE bitflock_library CLI11::CLI11)

include(cmake/Cuda.cmake)
include(cmake/Install.cmake)

if(BITFLOCK_TESTS)
  find_package(GTest REQUIRED)
  # The program loads Open MPI itself. Only the tests need its header.
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI REQUIRED COMPONENTS CXX)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/*.cpp)
  list(FILTER test_sources EXCLUDE REGEX "/tests/(shim|gpu|stand_in)/")
  add_library(file_faults MODULE EXCLUDE_FROM_ALL tests/shim/file_faults.cpp)
  add_executable(unit_tests EXCLUDE_FROM_ALL ${test_sources})
  target_link_libraries(unit_tests PRIVATE bitflock_library GTest::gmock GTest::gtest_main)
  # As a file, so that its include folder does not part these flags from those of gpu_tests.
  target_link_libraries(unit_tests PRIVATE "$<TARGET_FILE:bitflock_interface>")
  add_dependencies(unit_tests bitflock_interface)
  set_target_properties(unit_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
  set_source_files_properties(
    tests/fleet/mpi_library_test.cpp PROPERTIES INCLUDE_DIRECTORIES "${MPI_CXX_INCLUDE_DIRS}"
    SKIP_UNITY_BUILD_INCLUSION ON SKIP_PRECOMPILE_HEADERS ON)
  # The public header has names of its own that are internal ones too.
  set_source_files_properties(tests/cpp/interface_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  target_compile_options(unit_tests PRIVATE -O1)
  target_precompile_headers(unit_tests PRIVATE <ATen/ATen.h> <gmock/gmock.h> <gtest/gtest.h>)

  # A program of their own, since a GPU must be opened before any other use of LibTorch.
  file(GLOB gpu_test_sources CONFIGURE_DEPENDS tests/gpu/*.cpp)
  add_executable(gpu_tests EXCLUDE_FROM_ALL ${gpu_test_sources})
  target_link_libraries(gpu_tests PRIVATE bitflock_library GTest::gmock)
  set_target_properties(gpu_tests PROPERTIES UNITY_BUILD ON)
  target_compile_options(gpu_tests PRIVATE -O1)
  target_precompile_headers(gpu_tests REUSE_FROM unit_tests)

  file(GLOB stand_in_sources CONFIGURE_DEPENDS tests/stand_in/*.cpp)
  add_library(test_device MODULE EXCLUDE_FROM_ALL ${stand_in_sources}
                                 bitflock/fleet/nccl/nccl_channel.cpp)
  target_include_directories(test_device PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(test_device SYSTEM PRIVATE tests/stand_in)
  target_link_options(test_device PRIVATE LINKER:--no-undefined)
  target_link_libraries(test_device PRIVATE libtorch MPI::MPI_CXX fmt::fmt)
endif()
