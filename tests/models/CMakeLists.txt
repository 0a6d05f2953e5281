file(GLOB sources CONFIGURE_DEPENDS *.cc)
dsv_add_test(models_test SOURCES ${sources} LIBRARIES dsv_model_descriptions)
