add_library(dsv_kernels SHARED
  block_ops.cc
  fp8.cc
  gelu.cc
  grouping.cc
  matrix_ops.cc
  selection.cc
  self_check.cc
  sparse_attention.cc
  twins/block_ops.cc
  twins/grouping.cc
  twins/matrix_ops.cc
  twins/selection.cc
  twins/sparse_attention.cc
  twins/wide_rows.cc)
dsv_use_libtorch(dsv_kernels)

if(DSV_CUDA)
  add_subdirectory(cuda)
  target_sources(dsv_kernels PRIVATE
    bindings/block_ops.cc
    bindings/grouping.cc
    bindings/matrix_ops.cc
    bindings/selection.cc
    bindings/sparse_attention.cc
    bindings/wide_rows.cc)
  target_link_libraries(dsv_kernels PRIVATE dsv_portable_kernels dsv_hopper_kernels)
endif()
