# dsv_proto holds the messages that a trainer needs; dsv_rpc adds the services and links gRPC.

file(GLOB messages CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" dsv/v1/*.proto)
set(services ${messages})
list(FILTER messages EXCLUDE REGEX "_service\\.proto$")
list(FILTER services INCLUDE REGEX "_service\\.proto$")

# Generates C++ for `protos` and builds it as `target`; further arguments go to protoc.
function(dsv_proto_library target protos suffixes)
  foreach(suffix IN LISTS suffixes)
    list(TRANSFORM protos REPLACE "(.*)\\.proto$" "${CMAKE_CURRENT_BINARY_DIR}/\\1${suffix}"
         OUTPUT_VARIABLE files)
    list(APPEND generated ${files})
  endforeach()
  add_custom_command(OUTPUT ${generated}
    COMMAND protobuf::protoc -I. "--cpp_out=${CMAKE_CURRENT_BINARY_DIR}" ${ARGN} ${protos}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}" DEPENDS ${protos} ${messages})
  add_library(${target} STATIC ${generated})
  target_include_directories(${target} SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
  target_compile_options(${target} PRIVATE -w)
endfunction()

dsv_proto_library(dsv_proto "${messages}" ".pb.cc;.pb.h")
target_link_libraries(dsv_proto PUBLIC protobuf::libprotobuf)

dsv_proto_library(dsv_rpc "${services}" ".pb.cc;.pb.h;.grpc.pb.cc;.grpc.pb.h"
  "--grpc_out=${CMAKE_CURRENT_BINARY_DIR}"
  "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")
target_link_libraries(dsv_rpc PUBLIC dsv_proto gRPC::grpc++)
