file(GLOB sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
add_library(dsv_train STATIC ${sources})
dsv_use_libtorch(dsv_train)
target_link_libraries(dsv_train PUBLIC dsv_data dsv_model)

# Without the precompiled header: main.cc only parses the command line.
add_executable(dsv-trainer main.cc)
target_link_libraries(dsv-trainer PRIVATE dsv_train CLI11::CLI11)
