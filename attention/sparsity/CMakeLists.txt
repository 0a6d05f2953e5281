file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/torch_class\\.cc$")
add_library(dsv_sparsity STATIC ${sources})
target_link_libraries(dsv_sparsity PUBLIC dsv_kernels dsv_layout)
dsv_use_libtorch(dsv_sparsity)

add_library(dsv_sparsity_ops SHARED torch_class.cc)
target_link_libraries(dsv_sparsity_ops PRIVATE dsv_sparsity)
dsv_use_libtorch(dsv_sparsity_ops)
