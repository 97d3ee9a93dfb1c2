# The kernels and their tests alone, for a cross compiler. tools/arm/test.sh runs it.
cmake_minimum_required(VERSION 3.22)
project(bitflock_kernels LANGUAGES CXX)

cmake_path(SET root NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
include("${root}/cmake/Flags.cmake")
add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
find_path(HIGHWAY_HEADERS hwy/highway.h REQUIRED)
find_library(HIGHWAY_LIBRARY hwy REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS "${root}/bitflock/kernels/*.cpp")
set_source_files_properties(${kernels} PROPERTIES COMPILE_OPTIONS -O3)
file(GLOB tests CONFIGURE_DEPENDS "${root}/tests/kernels/*.cpp")
add_executable(kernel_tests ${kernels} ${tests} "${root}/bitflock/base/random.cpp")
target_include_directories(kernel_tests PRIVATE "${root}")
target_include_directories(kernel_tests SYSTEM PRIVATE "${HIGHWAY_HEADERS}")
target_link_libraries(kernel_tests PRIVATE gtest_main "${HIGHWAY_LIBRARY}" "${XXHASH_LIBRARY}")
