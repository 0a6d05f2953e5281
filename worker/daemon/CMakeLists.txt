file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
add_library(dsv_daemon STATIC ${sources})
target_link_libraries(dsv_daemon PUBLIC dsv_serving PRIVATE absl::random_random ${CMAKE_DL_LIBS})
# Only NVML's header is needed, with or without CUDA: the library is loaded at run time.
dsv_find_python_package(nvml_package nvidia.cu13)
set_source_files_properties(gpus.cc PROPERTIES COMPILE_OPTIONS "-isystem;${nvml_package}/include")

add_executable(dsv-worker main.cc)
target_link_libraries(dsv-worker PRIVATE dsv_daemon CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(dsv-worker PRIVATE DSV_TRAINER_HAS_CUDA=$<BOOL:${DSV_CUDA}>)
