add_library(dsv_kernels SHARED
  block_ops.cc
  selection.cc
  sparse_attention.cc
  twins/block_ops.cc
  twins/selection.cc
  twins/sparse_attention.cc)
dsv_use_libtorch(dsv_kernels)
