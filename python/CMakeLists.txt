# The compiled part of the wheel. pyproject.toml points here.
cmake_minimum_required(VERSION 3.22)
project(bitflock_wheel LANGUAGES NONE)

set(BITFLOCK_BUILT "" CACHE PATH "A finished build folder to take the program from")
if(BITFLOCK_BUILT)
  load_cache("${BITFLOCK_BUILT}" READ_WITH_PREFIX "" TORCH_ROOT)
else()
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
            "from importlib.util import find_spec; print(find_spec('torch').origin, end='')"
    OUTPUT_VARIABLE torch_module COMMAND_ERROR_IS_FATAL ANY)
  cmake_path(GET torch_module PARENT_PATH torch_package)
  set(TORCH_ROOT "${torch_package}" CACHE PATH "" FORCE)
  set(BITFLOCK_TESTS OFF CACHE BOOL "")
  set(BITFLOCK_BUILT "${PROJECT_BINARY_DIR}/program")
  add_subdirectory(.. "${BITFLOCK_BUILT}")
endif()

# LibTorch keeps its ABI only within one release, so the wheel must depend on the one it links.
file(STRINGS ../pyproject.toml dependency REGEX "^dependencies = " LIMIT_COUNT 1)
string(REGEX MATCH "torch==([0-9.]+)" dependency "${dependency}")
set(pinned "${CMAKE_MATCH_1}")
if(EXISTS "${TORCH_ROOT}/version.py")
  file(STRINGS "${TORCH_ROOT}/version.py" is_pinned REGEX "^__version__ = '${pinned}['+]")
endif()
if(NOT is_pinned)
  message(FATAL_ERROR "The wheel depends on ${dependency}, but '${TORCH_ROOT}' is not that "
                      "package. Build with `make TORCH_ROOT= wheel`.")
endif()
file(WRITE "${PROJECT_BINARY_DIR}/torch-version" "${pinned}")

install(FILES "${PROJECT_BINARY_DIR}/torch-version" DESTINATION bitflock/bin COMPONENT wheel)
install(PROGRAMS "${BITFLOCK_BUILT}/bitflock" DESTINATION bitflock/bin COMPONENT wheel)
install(PROGRAMS "${BITFLOCK_BUILT}/libbitflock_cuda.so" DESTINATION bitflock/bin COMPONENT wheel
        OPTIONAL)

# Where the build found torch and NVIDIA's packages, the wheel looks beside its own.
cmake_path(GET TORCH_ROOT PARENT_PATH site_packages)
install(CODE "set(site_packages [[${site_packages}]])" COMPONENT wheel)
install(
  CODE [[
    file(GLOB binaries "${CMAKE_INSTALL_PREFIX}/bitflock/bin/*bitflock*")
    foreach(binary IN LISTS binaries)
      file(READ_ELF "${binary}" RPATH old_style RUNPATH new_style)
      string(REPLACE "${site_packages}/" "$ORIGIN/../../" folders "${old_style}${new_style}")
      list(JOIN folders ":" folders)
      file(RPATH_SET FILE "${binary}" NEW_RPATH "${folders}")
    endforeach()
  ]]
  COMPONENT wheel)
