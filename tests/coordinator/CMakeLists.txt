file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
dsv_add_test(coordinator_test SOURCES ${sources} LIBRARIES dsv_coordinator)

add_executable(fake_trainer ../support/fake_trainer.cc)
target_link_libraries(fake_trainer PRIVATE dsv_common Threads::Threads)

add_executable(coordinator_load
  "${PROJECT_SOURCE_DIR}/benchmarks/coordinator_load.cc"
  "${PROJECT_SOURCE_DIR}/benchmarks/simulated_worker.cc")
target_link_libraries(coordinator_load
  PRIVATE dsv_planner dsv_rpc_support nlohmann_json::nlohmann_json)
add_dependencies(coordinator_load dsv-coordinator)
