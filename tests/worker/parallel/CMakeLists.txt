dsv_add_test(parallel_test LIBTORCH
  SOURCES process_group_test.cc ranks.cc self_attention_test.cc
  LIBRARIES dsv_parallel)
