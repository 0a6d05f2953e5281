# Python loads this library too, so it uses neither protobuf messages nor c10d.
add_library(dsv_sparsity STATIC
  attention.cc budget.cc calibration.cc controller.cc dense_attention.cc density.cc device.cc
  heads.cc key_unions.cc options.cc predictor.cc profiler.cc scorer.cc token_order.cc)
target_link_libraries(dsv_sparsity PUBLIC dsv_kernels)
dsv_use_libtorch(dsv_sparsity)

add_library(dsv_sparsity_ops SHARED torch_class.cc)
target_link_libraries(dsv_sparsity_ops PRIVATE dsv_sparsity)
dsv_use_libtorch(dsv_sparsity_ops)
