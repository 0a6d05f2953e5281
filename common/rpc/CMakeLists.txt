# What the programs that use the network share. A trainer links none of it.
add_library(dsv_rpc_support STATIC channel.cc endpoint.cc tokens.cc)
target_link_libraries(dsv_rpc_support PUBLIC dsv_common dsv_rpc PRIVATE crypto)
