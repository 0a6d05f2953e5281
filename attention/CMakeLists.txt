# DSV as a library. The trainer and Python both call it, so it knows no protobuf, model or job.
add_subdirectory(mask)
add_subdirectory(layout)
add_subdirectory(sparsity)

file(GLOB sources CONFIGURE_DEPENDS *.cc cache/*.cc exchange/*.cc execution/*.cc)
add_library(dsv_attention STATIC ${sources})
target_link_libraries(dsv_attention PUBLIC dsv_sparsity)
dsv_use_libtorch(dsv_attention)
