# Targets for the LibTorch inside a PyTorch wheel. Its own CMake package is of no use here: it
# demands a CUDA toolkit even for a CPU build, and adds its own architecture flags.

if(NOT EXISTS "${DSV_PYTHON}")
  message(FATAL_ERROR "DSV_VENV is '${DSV_VENV}', which is no Python environment; run scripts/build")
endif()

# Sets `variable` to the folder of a package in DSV_VENV, without importing it. The package must be
# there, unless OPTIONAL follows.
function(dsv_find_python_package variable package)
  execute_process(
    COMMAND "${DSV_PYTHON}" -c
            "import importlib.util as u; print(u.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed AND NOT "OPTIONAL" IN_LIST ARGN)
    message(FATAL_ERROR "${DSV_PYTHON} lacks the package ${package}; run scripts/setup")
  endif()
  set(${variable} "${folder}" PARENT_SCOPE)
endfunction()

if(SKBUILD)
  execute_process(COMMAND "${DSV_PYTHON}" "${PROJECT_SOURCE_DIR}/scripts/lib/user_torch.py"
    OUTPUT_VARIABLE DSV_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  if(NOT EXISTS "${DSV_TORCH_DIR}/lib/libtorch_cuda.so")
    set(DSV_CUDA OFF)
  endif()
else()
  dsv_find_python_package(DSV_TORCH_DIR torch)
  file(CREATE_LINK "${DSV_VENV}" "${DSV_PRIVATE_DIR}/venv" SYMBOLIC)
  file(CREATE_LINK "${DSV_TORCH_DIR}" "${DSV_PRIVATE_DIR}/libtorch" SYMBOLIC)
endif()

# Python compares this with the PyTorch that it runs under.
file(READ "${DSV_TORCH_DIR}/version.py" torch_versions)
string(REGEX MATCH "__version__ = '([^']+)'" matched "${torch_versions}")
file(CONFIGURE OUTPUT "${DSV_PRIVATE_DIR}/torch-version" CONTENT "${CMAKE_MATCH_1}\n")

add_library(dsv_libtorch INTERFACE)
# The wheel ships an old protobuf's headers, so it is searched after the system's folders.
target_compile_options(dsv_libtorch INTERFACE
  "SHELL:-idirafter ${DSV_TORCH_DIR}/include"
  "SHELL:-idirafter ${DSV_TORCH_DIR}/include/torch/csrc/api/include")
target_compile_definitions(dsv_libtorch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO)
target_link_directories(dsv_libtorch INTERFACE "${DSV_TORCH_DIR}/lib")
# libtorch_cpu exports some protobuf symbols too; the system's must come first.
target_link_libraries(dsv_libtorch INTERFACE
  $<TARGET_NAME_IF_EXISTS:protobuf::libprotobuf> torch_cpu c10)

if(DSV_CUDA)
  target_compile_definitions(dsv_libtorch INTERFACE DSV_CUDA USE_C10D_NCCL)
  # Nothing names libtorch_cuda's symbols, but loading it registers the CUDA backend.
  target_link_libraries(dsv_libtorch INTERFACE
    "-Wl,--push-state,--no-as-needed,-ltorch_cuda,--pop-state" c10_cuda dsv_cuda_runtime)
endif()

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/torch_pch.cc" CONTENT "")
add_library(dsv_torch_pch OBJECT "${PROJECT_BINARY_DIR}/torch_pch.cc")
target_link_libraries(dsv_torch_pch PRIVATE dsv_libtorch)
target_precompile_headers(dsv_torch_pch PRIVATE
  <ATen/ATen.h> <torch/autograd.h> <torch/library.h> <torch/types.h>)

# Links `target` to LibTorch and gives it the one precompiled header. The target must add no
# compiler flags of its own, or the header no longer fits.
function(dsv_use_libtorch target)
  target_link_libraries(${target} PUBLIC dsv_libtorch)
  target_precompile_headers(${target} REUSE_FROM dsv_torch_pch)
  set_target_properties(${target} PROPERTIES DEFINE_SYMBOL "")
  target_compile_options(${target} PRIVATE -fPIC)
endfunction()
