# dsv_client is the C++ client, and dsv_cli the commands built on it.
add_library(dsv_client STATIC job_client.cc)
target_link_libraries(dsv_client PUBLIC dsv_common dsv_rpc dsv_rpc_support)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *.cc)
list(REMOVE_ITEM sources job_client.cc main.cc)
add_library(dsv_cli STATIC ${sources})
target_link_libraries(dsv_cli
  PUBLIC dsv_client
  PRIVATE dsv_dashboard dsv_planner dsv_serving crypto nlohmann_json::nlohmann_json)
set_source_files_properties(local/hardware.cc PROPERTIES
  COMPILE_DEFINITIONS "DSV_HAS_CUDA=$<BOOL:${DSV_CUDA}>")
# CLI11's templates take long to optimise, and run once.
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(dsv main.cc)
target_link_libraries(dsv PRIVATE dsv_cli CLI11::CLI11)
