# The trainer and Python share this library, so it must not depend on protobuf, models or jobs.
add_subdirectory(mask)
add_subdirectory(layout)
add_subdirectory(sparsity)

file(GLOB sources CONFIGURE_DEPENDS *.cc cache/*.cc exchange/*.cc execution/*.cc)
add_library(dsv_attention STATIC ${sources})
target_link_libraries(dsv_attention PUBLIC dsv_sparsity)
dsv_use_libtorch(dsv_attention)
