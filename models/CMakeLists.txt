# The coordinator and the client read descriptions too, so these link no LibTorch.
file(GLOB descriptions CONFIGURE_DEPENDS */description.cc stored/*.cc family.cc model_use.cc presets.cc
  timesteps.cc)
add_library(dsv_model_descriptions STATIC ${descriptions})
target_link_libraries(dsv_model_descriptions PUBLIC dsv_common)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(REMOVE_ITEM sources ${descriptions})
add_library(dsv_models STATIC ${sources})
dsv_use_libtorch(dsv_models)
target_link_libraries(dsv_models PUBLIC dsv_product_sum dsv_model_descriptions)
