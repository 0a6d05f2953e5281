file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(planner_test SOURCES ${sources} LIBRARIES dsv_planner)
