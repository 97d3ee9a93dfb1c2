# cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
cmake_minimum_required(VERSION 3.22)
project(quantize LANGUAGES CXX)

find_package(bitflock 0.2 REQUIRED)
add_executable(quantize quantize.cpp)
target_link_libraries(quantize PRIVATE bitflock::bitflock)
