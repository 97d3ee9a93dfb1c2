# What `cmake --install` gives: the program, shell completion, and the C++ interface as a package.
# The wheel's layout is in python/CMakeLists.txt.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(bitflock_interface STATIC cpp/child.cpp cpp/run.cpp)
set_target_properties(bitflock_interface PROPERTIES OUTPUT_NAME bitflock EXPORT_NAME bitflock
                                                    POSITION_INDEPENDENT_CODE ON)
target_compile_features(bitflock_interface INTERFACE cxx_std_17)
target_include_directories(
  bitflock_interface PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include>"
  PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(bitflock_interface PRIVATE "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")
set(installed_program "${CMAKE_INSTALL_BINDIR}/bitflock")
target_compile_definitions(
  bitflock_interface PRIVATE BITFLOCK_VERSION="${PROJECT_VERSION}"
  INTERFACE "$<INSTALL_INTERFACE:BITFLOCK_PROGRAM=\"$<INSTALL_PREFIX>/${installed_program}\">")

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/bitflock")
install(TARGETS bitflock_interface EXPORT bitflock INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY cpp/include/ TYPE INCLUDE)
install(EXPORT bitflock NAMESPACE bitflock:: FILE bitflockConfig.cmake
        DESTINATION "${package_folder}")
write_basic_package_version_file(bitflockConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/bitflockConfigVersion.cmake" DESTINATION "${package_folder}")

# The CUDA module must lie beside the program, and does not belong in bin/. Both are copied as
# files, so they go on finding LibTorch in TORCH_ROOT.
set(private_folder "${CMAKE_INSTALL_LIBEXECDIR}/bitflock")
install(PROGRAMS "$<TARGET_FILE:bitflock>" DESTINATION "${private_folder}")
if(TARGET bitflock_cuda)
  install(PROGRAMS "$<TARGET_FILE:bitflock_cuda>" DESTINATION "${private_folder}")
endif()
set(staged "${PROJECT_BINARY_DIR}/to-install")
file(RELATIVE_PATH from_bin "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBEXECDIR}")
file(MAKE_DIRECTORY "${staged}")
file(CREATE_LINK "${from_bin}/bitflock/bitflock" "${staged}/link" SYMBOLIC)
install(FILES "${staged}/link" TYPE BIN RENAME bitflock)

function(install_completion shell folder name)
  install(CODE "execute_process(COMMAND [[$<TARGET_FILE:bitflock>]] completion ${shell}
                                OUTPUT_FILE [[${staged}/${shell}]] COMMAND_ERROR_IS_FATAL ANY)")
  install(FILES "${staged}/${shell}" DESTINATION "${CMAKE_INSTALL_DATADIR}/${folder}"
          RENAME "${name}")
endfunction()
install_completion(bash bash-completion/completions bitflock)
install_completion(zsh zsh/site-functions _bitflock)
install_completion(fish fish/vendor_completions.d bitflock.fish)
