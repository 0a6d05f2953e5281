# What the programs that use the network share. A trainer links none of it.
add_library(dsv_rpc_support STATIC channel.cc endpoint.cc interfaces.cc socket_owner.cc
            tokens.cc)
target_link_libraries(dsv_rpc_support PUBLIC dsv_common dsv_rpc PRIVATE crypto)

# What only the two daemons need.
add_library(dsv_serving STATIC http_server.cc listener.cc metrics_page.cc server_process.cc
            task_queue.cc)
target_link_libraries(dsv_serving
  PUBLIC dsv_rpc_support PkgConfig::prometheus Threads::Threads
  PRIVATE absl::synchronization nlohmann_json::nlohmann_json PkgConfig::httplib ssl crypto)
