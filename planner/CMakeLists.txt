file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(dsv_planner STATIC ${sources})
target_link_libraries(dsv_planner PUBLIC dsv_layout dsv_model_descriptions)
