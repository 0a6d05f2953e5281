file(GLOB sources CONFIGURE_DEPENDS *.cc)
add_library(dsv_planner STATIC ${sources})
target_link_libraries(dsv_planner PUBLIC dsv_model_descriptions)
# The search prices thousands of layouts while a job waits for the result.
target_compile_options(dsv_planner PRIVATE $<$<CONFIG:Release>:-O2>)
