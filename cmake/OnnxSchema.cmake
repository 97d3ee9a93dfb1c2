# Defines the target `onnx_schema` from the `onnx` package's .proto file. The distributions' ONNX
# libraries are years apart, and some have none.
set(ONNX_ROOT "${TORCH_ROOT}/../onnx" CACHE PATH "The folder of the Python package onnx")
if(NOT EXISTS "${ONNX_ROOT}/onnx-ml.proto")
  message(FATAL_ERROR "No onnx-ml.proto in ONNX_ROOT='${ONNX_ROOT}'. Run `make`, or point ONNX_ROOT "
                      "at the onnx package's folder.")
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${ONNX_ROOT}/onnx-ml.proto")
file(READ "${ONNX_ROOT}/onnx-ml.proto" schema)
# The limits on a model walk its descriptors, which the lite runtime lacks.
string(REPLACE "option optimize_for = LITE_RUNTIME;" "" schema "${schema}")
set(schema_folder "${PROJECT_BINARY_DIR}/schema")
file(CONFIGURE OUTPUT "${schema_folder}/onnx-ml.proto" CONTENT "@schema@" @ONLY)
add_custom_command(
  OUTPUT "${schema_folder}/onnx-ml.pb.cc" "${schema_folder}/onnx-ml.pb.h"
  COMMAND protobuf::protoc --cpp_out=. onnx-ml.proto
  DEPENDS "${schema_folder}/onnx-ml.proto"
  WORKING_DIRECTORY "${schema_folder}")

add_library(onnx_schema STATIC "${schema_folder}/onnx-ml.pb.cc")
target_compile_options(onnx_schema PRIVATE -O1 -w)
target_include_directories(onnx_schema SYSTEM PUBLIC "${schema_folder}")
target_link_libraries(onnx_schema PUBLIC protobuf::libprotobuf)
