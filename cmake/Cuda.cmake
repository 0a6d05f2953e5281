# CUDA comes from the Python environment, so that it matches PyTorch's and no toolkit is needed.

dsv_find_python_package(DSV_CUDA_DIR nvidia.cu13)
# Only the trainer includes NCCL's header.
dsv_find_python_package(DSV_NCCL_DIR nvidia.nccl OPTIONAL)
dsv_find_python_package(DSV_CUTLASS_DIR cutlass_library)

set(CMAKE_CUDA_COMPILER "${DSV_CUDA_DIR}/bin/nvcc")
set(CMAKE_CUDA_FLAGS "-L${DSV_CUDA_DIR}/lib")
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
# Each kernel library names its own architectures.
set(CMAKE_CUDA_ARCHITECTURES OFF)
enable_language(CUDA)
# CMake 3.25.1 does not know this flag.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)

add_library(dsv_cuda_runtime INTERFACE)
target_include_directories(dsv_cuda_runtime SYSTEM INTERFACE
  "${DSV_CUDA_DIR}/include" "$<$<BOOL:${DSV_NCCL_DIR}>:${DSV_NCCL_DIR}/include>")
target_link_directories(dsv_cuda_runtime INTERFACE "${DSV_CUDA_DIR}/lib")
if(torch_versions MATCHES "\ncuda[^=]*= '13\\.")
  target_link_libraries(dsv_cuda_runtime INTERFACE -l:libcudart.so.13)
else()
  # A PyTorch for another CUDA brings no runtime that the kernels can use.
  target_link_libraries(dsv_cuda_runtime INTERFACE cudart_static ${CMAKE_DL_LIBS} rt)
endif()
list(APPEND CMAKE_INSTALL_RPATH
  "$ORIGIN/../lib/dsv/libtorch/../nvidia/cu13/lib" "$ORIGIN/libtorch/../nvidia/cu13/lib")
