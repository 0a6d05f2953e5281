set(generated_folder "${PROJECT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated_folder}")
set(protos coordinator/api/health.proto coordinator/store/records.proto
    coordinator/run_folder/tensorboard_event.proto)
foreach(suffix .pb.cc .pb.h)
  list(TRANSFORM protos REPLACE "(.*)\\.proto$" "${generated_folder}/\\1${suffix}"
       OUTPUT_VARIABLE files)
  list(APPEND generated ${files})
endforeach()
list(TRANSFORM protos PREPEND "${PROJECT_SOURCE_DIR}/" OUTPUT_VARIABLE proto_paths)
add_custom_command(OUTPUT ${generated}
  COMMAND protobuf::protoc -I. -Iproto "--cpp_out=${generated_folder}" ${protos}
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" DEPENDS ${proto_paths})
add_library(dsv_coordinator_proto STATIC ${generated})
target_include_directories(dsv_coordinator_proto SYSTEM PUBLIC "${generated_folder}")
target_compile_options(dsv_coordinator_proto PRIVATE -w)
target_link_libraries(dsv_coordinator_proto PUBLIC dsv_rpc)

add_subdirectory(dashboard)

file(GLOB sources CONFIGURE_DEPENDS
     *.cc api/*.cc cluster/*.cc jobs/*.cc run_folder/*.cc scheduling/*.cc store/*.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
add_library(dsv_coordinator STATIC ${sources})
target_link_libraries(dsv_coordinator
  PUBLIC dsv_coordinator_proto dsv_dashboard dsv_planner dsv_serving absl::btree
  PRIVATE SQLite::SQLite3 PkgConfig::libpq PkgConfig::httplib
          absl::random_random gRPC::grpc++_reflection nlohmann_json::nlohmann_json)

add_executable(dsv-coordinator main.cc)
target_link_libraries(dsv-coordinator PRIVATE dsv_coordinator CLI11::CLI11)
