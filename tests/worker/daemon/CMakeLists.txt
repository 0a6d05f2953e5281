file(GLOB sources CONFIGURE_DEPENDS *_test.cc)
dsv_add_test(daemon_test SOURCES ${sources} LIBRARIES dsv_daemon)
add_dependencies(daemon_test fake_trainer)

add_library(fake_nvml MODULE fake_nvml.cc)
set_target_properties(fake_nvml PROPERTIES OUTPUT_NAME nvidia-ml SUFFIX .so.1
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/fake-driver")
