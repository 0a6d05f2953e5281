# clang-tidy cannot read these sources, so the compiler's warnings are errors instead.
set(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} --expt-relaxed-constexpr --Werror=all-warnings")

add_library(dsv_portable_kernels OBJECT
  block_ops.cu
  finish_gradients.cu
  group_by_content.cu
  prepare.cu
  run_means.cu
  select_keys.cu
  portable/key_value_gradient.cu
  portable/query_passes.cu)
# Newer GPUs compile the PTX when they load it.
target_compile_options(dsv_portable_kernels PRIVATE
  -gencode=arch=compute_80,code=sm_80 "-gencode=arch=compute_90,code=[sm_90,compute_90]")

add_library(dsv_hopper_kernels OBJECT
  hopper/backward.cu
  hopper/backward_schedule.cu
  hopper/forward.cu)
target_compile_options(dsv_hopper_kernels PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_include_directories(dsv_hopper_kernels SYSTEM PRIVATE "${DSV_CUTLASS_DIR}/source/include")
