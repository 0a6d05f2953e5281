file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(client_test SOURCES ${sources} LIBRARIES dsv_cli)
