add_library(dsv_parallel STATIC
  executor.cc lanes.cc process_group.cc route.cc schedule.cc selection_store.cc
  self_attention.cc sparsity_protos.cc tail_shards.cc task_runner.cc)
target_link_libraries(dsv_parallel PUBLIC dsv_common dsv_sparsity)
dsv_use_libtorch(dsv_parallel)
