file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(planner_test SOURCES ${sources} LIBRARIES dsv_planner)

find_package(benchmark CONFIG REQUIRED)
add_executable(planner_benchmark "${PROJECT_SOURCE_DIR}/benchmarks/cpp/planner.cc")
target_link_libraries(planner_benchmark PRIVATE dsv_planner benchmark::benchmark)
