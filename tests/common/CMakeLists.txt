file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(common_test SOURCES ${sources} LIBRARIES dsv_common)
# It takes seconds, but a parser of quadratic time would need minutes for the long manifests.
set_tests_properties(common_test PROPERTIES TIMEOUT 90)
set_source_files_properties(job_spec_test.cc PROPERTIES
  COMPILE_DEFINITIONS "DSV_SOURCE_DIR=\"${PROJECT_SOURCE_DIR}\"")
