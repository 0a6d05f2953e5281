file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(common_test SOURCES ${sources} LIBRARIES dsv_common)
