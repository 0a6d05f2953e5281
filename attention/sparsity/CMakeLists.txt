file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(dsv_sparsity STATIC ${sources})
target_link_libraries(dsv_sparsity PUBLIC dsv_kernels dsv_layout)
dsv_use_libtorch(dsv_sparsity)
