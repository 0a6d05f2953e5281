add_subdirectory(sparsity)
if(SKBUILD)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc exchange/*.cc)
add_library(dsv_attention STATIC ${sources})
target_link_libraries(dsv_attention PUBLIC dsv_common dsv_sparsity)
dsv_use_libtorch(dsv_attention)
