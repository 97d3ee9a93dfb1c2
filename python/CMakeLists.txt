# The compiled part of the wheel. pyproject.toml points here.
cmake_minimum_required(VERSION 3.22)
project(bitflock_wheel LANGUAGES NONE)

# LibTorch keeps its ABI only within one release, so each program's folder names the one it links.
function(install_program built torch)
  if(NOT EXISTS "${torch}/version.py")
    message(FATAL_ERROR "A wheel is built against the Python package torch, and '${torch}' is none.")
  endif()
  file(STRINGS "${torch}/version.py" version REGEX "^__version__ = ")
  string(REGEX REPLACE "^[^'\"]*.([^'\"+]+).*" "\\1" version "${version}")
  string(REGEX REPLACE "^([0-9]+\\.[0-9]+)\\.[0-9]+$" "\\1" release "${version}")
  set(folder "bitflock/bin/torch-${release}")
  install(PROGRAMS "${built}/bitflock" DESTINATION "${folder}" COMPONENT wheel)
  install(PROGRAMS "${built}/libbitflock_cuda.so" DESTINATION "${folder}" COMPONENT wheel OPTIONAL)

  # Where the build found torch and NVIDIA's packages, the wheel looks beside its own.
  cmake_path(GET torch PARENT_PATH site_packages)
  install(CODE "set(site_packages [[${site_packages}]])\nset(folder ${folder})" COMPONENT wheel)
  install(
    CODE [[
      file(GLOB binaries "${CMAKE_INSTALL_PREFIX}/${folder}/*")
      foreach(binary IN LISTS binaries)
        file(READ_ELF "${binary}" RPATH old_style RUNPATH new_style)
        string(REPLACE "${site_packages}/" "$ORIGIN/../../../" folders "${old_style}${new_style}")
        list(JOIN folders ":" folders)
        file(RPATH_SET FILE "${binary}" NEW_RPATH "${folders}")
      endforeach()
    ]]
    COMPONENT wheel)
endfunction()

set(BITFLOCK_BUILT "" CACHE STRING "Finished build folders to take the programs from")
foreach(built IN LISTS BITFLOCK_BUILT)
  load_cache("${built}" READ_WITH_PREFIX built_ TORCH_ROOT)
  install_program("${built}" "${built_TORCH_ROOT}")
endforeach()

if(NOT BITFLOCK_BUILT)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(find_spec('onnx').origin, end='')"
    OUTPUT_VARIABLE onnx_module COMMAND_ERROR_IS_FATAL ANY)
  cmake_path(GET onnx_module PARENT_PATH onnx_package)
  set(ONNX_ROOT "${onnx_package}" CACHE PATH "" FORCE)
  set(TORCH_ROOT "$ENV{TORCH_ROOT}" CACHE PATH "" FORCE)
  set(BITFLOCK_TESTS OFF CACHE BOOL "")
  add_subdirectory(.. program)
  install_program("${PROJECT_BINARY_DIR}/program" "${TORCH_ROOT}")
endif()
