# clang-tidy cannot read these sources, so the compiler's warnings are errors instead.
set(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} --expt-relaxed-constexpr --Werror=all-warnings")

add_library(dsv_portable_kernels OBJECT
  finish_gradients.cu
  group_by_content.cu
  layers/block_ops.cu
  layers/fp8_transpose.cu
  layers/low_rank.cu
  layers/matrix_ops.cu
  layers/wide_rows.cu
  prepare.cu
  run_means.cu
  select_keys.cu
  tail_slope.cu
  portable/backward.cu
  portable/forward.cu
  portable/slope_gradient.cu)
# Ampere's code serves Ada too. GPUs after Blackwell compile the PTX when they load it.
target_compile_options(dsv_portable_kernels PRIVATE
  -gencode=arch=compute_80,code=sm_80
  "-gencode=arch=compute_90,code=[sm_90,sm_100,sm_120,compute_90]")
# Only Ada's own code converts to FP8 in one instruction.
set_source_files_properties(layers/block_ops.cu layers/fp8_transpose.cu layers/wide_rows.cu
  PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_89,code=sm_89)

add_library(dsv_hopper_kernels OBJECT
  hopper/backward.cu
  hopper/backward_schedule.cu
  hopper/forward.cu)
target_compile_options(dsv_hopper_kernels PRIVATE -gencode=arch=compute_90a,code=sm_90a)
target_include_directories(dsv_hopper_kernels SYSTEM PRIVATE "${DSV_CUTLASS_DIR}/source/include")
