file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
dsv_add_test(coordinator_test SOURCES ${sources} LIBRARIES dsv_coordinator)

add_executable(fake_trainer ../support/fake_trainer.cc)
target_link_libraries(fake_trainer PRIVATE dsv_common Threads::Threads)

foreach(library faulty_storage shifted_clock)
  add_library(${library} MODULE ../support/${library}.cc)
  set_target_properties(${library} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test-bin" CXX_VISIBILITY_PRESET default)
  # It is preloaded, which a sanitizer's run-time library does not allow of instrumented code.
  target_compile_options(${library} PRIVATE -fno-sanitize=all)
  target_link_options(${library} PRIVATE -fno-sanitize=all)
  target_link_libraries(${library} PRIVATE ${CMAKE_DL_LIBS})
endforeach()

add_executable(coordinator_load
  "${PROJECT_SOURCE_DIR}/benchmarks/cpp/coordinator_load.cc"
  "${PROJECT_SOURCE_DIR}/benchmarks/cpp/simulated_worker.cc")
target_link_libraries(coordinator_load
  PRIVATE dsv_planner dsv_rpc_support nlohmann_json::nlohmann_json)
add_dependencies(coordinator_load dsv-coordinator)
