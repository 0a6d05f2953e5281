find_package(ZLIB REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(dsv_data STATIC ${sources})
dsv_use_libtorch(dsv_data)
target_link_libraries(dsv_data PUBLIC dsv_common dsv_sparsity PRIVATE ZLIB::ZLIB)
