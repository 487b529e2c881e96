// cuBLAS and cuDNN. One algorithm always fits.
#include <cublasLt.h>
#include <cudnn_graph.h>

#include <cstring>

#include "device.h"

using namespace null_gpu;

EXPORT cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  new_handle(handle);
  return CUBLAS_STATUS_SUCCESS;
}
EXPORT cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  new_handle(handle);
  return CUBLAS_STATUS_SUCCESS;
}
EXPORT size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
EXPORT cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                                     cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                                     cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                                     cublasLtMatmulHeuristicResult_t results[], int* count) {
  results[0] = {};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

EXPORT cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  new_handle(handle);
  return CUDNN_STATUS_SUCCESS;
}
// Execution plans are counted, since on a real card each is a compilation at run time.
EXPORT cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                                  cudnnBackendDescriptor_t* descriptor) {
  counters.cudnn_plans += type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
  new_handle(descriptor);
  return CUDNN_STATUS_SUCCESS;
}
EXPORT cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const, cudnnBackendAttributeName_t name,
                                              cudnnBackendAttributeType_t type, int64_t wanted, int64_t* count,
                                              void* values) {
  size_t integer_bytes = type == CUDNN_TYPE_INT64 ? 8 : type == CUDNN_TYPE_INT32 ? 4 : 0;
  if (count) *count = integer_bytes || name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  if (values && wanted) memset(values, 0, integer_bytes);
  return CUDNN_STATUS_SUCCESS;
}
