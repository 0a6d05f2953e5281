file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(dsv_model STATIC ${sources})
dsv_use_libtorch(dsv_model)
target_link_libraries(dsv_model PUBLIC dsv_common dsv_parallel)
