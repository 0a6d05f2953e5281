find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/test-bin")

# One executable, run as one CTest test: loading LibTorch once for each case would take minutes.
#   dsv_add_test(name SOURCES a.cc ... LIBRARIES x ... [LIBTORCH])
function(dsv_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg LIBTORCH "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main rapidcheck)
  if(arg_LIBTORCH)
    dsv_use_libtorch(${name})
  endif()
  add_test(NAME ${name} COMMAND ${name})
  # As in the trainer, freed tensors' pages are kept: faulting them in again takes a sixth of the time.
  set(tunables glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=1073741824)
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 1800 ENVIRONMENT "RC_PARAMS=seed=1;GLIBC_TUNABLES=${tunables}")
endfunction()

add_subdirectory(common)
add_subdirectory(kernels)
add_subdirectory(attention)
add_subdirectory(models)
add_subdirectory(planner)
add_subdirectory(coordinator)
add_subdirectory(worker)
add_subdirectory(client)

if(DSV_CUDA)
  add_library(kernel_trace MODULE "${PROJECT_SOURCE_DIR}/benchmarks/cpp/kernel_trace.cc")
  target_link_libraries(kernel_trace PRIVATE dsv_cuda_runtime -l:libcupti.so.13)
  set_target_properties(kernel_trace PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")
endif()
