file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(engine_test SOURCES ${sources} LIBRARIES dsv_engine LIBTORCH)
