# The coordinator and the client read descriptions too, so these link no LibTorch.
add_library(dsv_model_descriptions STATIC presets.cc wan/config.cc)
target_link_libraries(dsv_model_descriptions PUBLIC dsv_common)

add_library(dsv_models STATIC layers.cc wan/block.cc wan/model.cc)
dsv_use_libtorch(dsv_models)
target_link_libraries(dsv_models PUBLIC dsv_kernels dsv_model_descriptions)
