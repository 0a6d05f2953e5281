file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(data_test SOURCES ${sources} LIBRARIES dsv_data LIBTORCH)
