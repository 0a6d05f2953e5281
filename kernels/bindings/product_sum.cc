#include <ATen/ATen.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/bindings/bindings.h"

namespace dsv::kernels::bindings {
namespace {

constexpr uint32_t kAlignment = 16;

void Check(cublasStatus_t status) {
  TORCH_CHECK(status == CUBLAS_STATUS_SUCCESS, "cuBLASLt: ", cublasLtGetStatusString(status));
}

// cuBLASLt stores matrices by columns, so it sees every matrix transposed.
cublasLtMatrixLayoutOpaque_t LayoutOf(const at::Tensor& matrix) {
  cublasLtMatrixLayoutOpaque_t layout;
  const cudaDataType type = matrix.scalar_type() == at::kBFloat16 ? CUDA_R_16BF : CUDA_R_8F_E4M3;
  Check(cublasLtMatrixLayoutInit(&layout, type, matrix.size(1), matrix.size(0), matrix.size(1)));
  return layout;
}

cublasLtMatmulDescOpaque_t Describe(const Factor& left, const Factor& right,
                                    const at::Tensor& bias) {
  cublasLtMatmulDescOpaque_t product;
  Check(cublasLtMatmulDescInit(&product, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    Check(cublasLtMatmulDescSetAttribute(&product, attribute, static_cast<const void*>(&value),
                                         sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (bias.defined()) {
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data_ptr());
  }
  if (left.scales.defined()) {
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, right.scales.data_ptr());
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, left.scales.data_ptr());
    set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
  }
  return product;
}

cublasLtMatmulPreferenceOpaque_t Limits(uint64_t workspace_bytes) {
  cublasLtMatmulPreferenceOpaque_t limits;
  Check(cublasLtMatmulPreferenceInit(&limits));
  Check(cublasLtMatmulPreferenceSetAttribute(&limits, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &workspace_bytes, sizeof(workspace_bytes)));
  for (const auto matrix :
       {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
    Check(cublasLtMatmulPreferenceSetAttribute(&limits, matrix, &kAlignment, sizeof(kAlignment)));
  }
  return limits;
}

}  // namespace

// The fused product has been tested only on Hopper.
bool CanFuseProductSum(const at::Tensor& addend, int64_t depth) {
  return addend.is_cuda() && addend.scalar_type() == at::kBFloat16 && addend.numel() > 0 &&
         addend.size(-1) % kAlignment == 0 && depth > 0 && depth % kAlignment == 0 &&
         at::cuda::getDeviceProperties(addend.get_device())->major == 9;
}

void ProductSum(const at::Tensor& result, const at::Tensor& addend, const Factor& left,
                const Factor& right, const at::Tensor& bias, float scale) {
  const c10::cuda::CUDAGuard guard(result.device());
  cublasLtHandle_t handle = at::cuda::getCurrentCUDABlasLtHandle();
  const size_t workspace_bytes = at::cuda::getCUDABlasLtWorkspaceSize();
  cublasLtMatmulDescOpaque_t product = Describe(left, right, bias);
  cublasLtMatmulPreferenceOpaque_t limits = Limits(workspace_bytes);
  cublasLtMatrixLayoutOpaque_t a = LayoutOf(right.values), b = LayoutOf(left.values),
                               sum = LayoutOf(result);
  cublasLtMatmulHeuristicResult_t best;
  int found = 0;
  Check(cublasLtMatmulAlgoGetHeuristic(handle, &product, &a, &b, &sum, &sum, &limits, 1, &best,
                                       &found));
  TORCH_CHECK(found == 1, "cuBLASLt cannot multiply ", left.values.sizes(), " by ",
              right.values.sizes());
  const float one = 1;
  Check(cublasLtMatmul(handle, &product, &scale, right.values.data_ptr(), &a,
                       left.values.data_ptr(), &b, &one, addend.data_ptr(), &sum, result.data_ptr(),
                       &sum, &best.algo, at::cuda::getCUDABlasLtWorkspace(), workspace_bytes,
                       c10::cuda::getCurrentCUDAStream()));
}

}  // namespace dsv::kernels::bindings
