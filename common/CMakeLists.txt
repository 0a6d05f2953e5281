# dsv_common links neither gRPC nor LibTorch, so that every program can use it. What needs gRPC
# lives in rpc/.
file(GLOB sources CONFIGURE_DEPENDS data/*.cc job/*.cc run/*.cc system/*.cc)
add_library(dsv_common STATIC ${sources})
target_compile_definitions(dsv_common PRIVATE DSV_VERSION="${PROJECT_VERSION}")
target_link_libraries(dsv_common
  PUBLIC dsv_proto absl::statusor absl::strings absl::str_format absl::time
  PRIVATE crypto nlohmann_json::nlohmann_json spdlog::spdlog yaml-cpp)

add_subdirectory(rpc)
