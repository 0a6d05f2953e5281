file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(layout_test SOURCES ${sources} LIBRARIES dsv_layout)
