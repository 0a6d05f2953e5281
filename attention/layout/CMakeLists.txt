# The coordinator also links this library, so the library must not use LibTorch or protobuf.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
add_library(dsv_layout STATIC ${sources})
target_link_libraries(dsv_layout PUBLIC dsv_mask)
# The search evaluates thousands of layouts while a job waits for the result.
target_compile_options(dsv_layout PRIVATE $<$<CONFIG:Release>:-O2>)
