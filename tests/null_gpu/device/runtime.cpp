// CUDA's runtime API.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "device.h"

using namespace null_gpu;

static thread_local cudaError_t last_error;
static thread_local cudaStream_t capturing;  // the stream whose work this thread records in a graph
static thread_local intptr_t capture_id;

template <class T, class Value>
static cudaError_t answer(T* place, Value value) {
  *place = T(value);
  return cudaSuccess;
}

// Devices

EXPORT cudaError_t cudaGetDeviceCount(int* count) {
  return start() ? answer(count, device_count()) : last_error = cudaErrorInitializationError;
}
EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
EXPORT cudaError_t cudaSetDevice(int device) {
  return device < device_count() ? answer(&current_device, device) : last_error = cudaErrorInvalidDevice;
}
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return cudaError_t(cuDriverGetVersion(version)); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, attribute(which));
}
EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  strncpy(card->name, getenv("NULL_NAME") ?: "NVIDIA H100 80GB HBM3", sizeof card->name - 1);
  card->totalGlobalMem = capacity();
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}
EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                                    unsigned long long, cudaDriverEntryPointQueryResult* found) {
  return cudaError_t(cuGetProcAddress(name, function, version, 0, (CUdriverProcAddressQueryResult*)found));
}

// Errors

EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }
EXPORT cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}
EXPORT const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorHostMemoryAlreadyRegistered: return "part or all of the requested memory range is already mapped";
    default: return "unknown error";
  }
}
EXPORT const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Memory

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity();
  return answer(free, free_memory());
}
EXPORT cudaError_t cudaMalloc(void** address, size_t bytes) {
  *address = address_space(bytes);
  return take_memory(*address, bytes) ? cudaSuccess : last_error = cudaErrorMemoryAllocation;
}
EXPORT cudaError_t cudaFree(void* address) {
  release_memory(address);
  return cudaSuccess;
}
EXPORT cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
  *address = mmap(nullptr, bytes ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return cudaHostRegister(*address, bytes, 0);
}
EXPORT cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
  return pin(address, bytes) ? cudaSuccess : last_error = cudaErrorHostMemoryAlreadyRegistered;
}
EXPORT cudaError_t cudaHostUnregister(void* address) {
  return unpin(address) ? cudaSuccess : last_error = cudaErrorHostMemoryNotRegistered;
}
EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void*) {
  return answer(attributes, cudaPointerAttributes{});
}
// Every number read back is 0, and every single boolean is true. Large buffers stay untouched, and so unmapped.
EXPORT cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  abort_if_stale(source, bytes);
  abort_if_stale(target, bytes);
  if (kind == cudaMemcpyDeviceToHost && bytes < 1 << 20) memset(target, bytes == 1, bytes);
  return cudaSuccess;
}

// Streams and events

EXPORT cudaError_t cudaDeviceSynchronize() {
  if (capturing) return last_error = cudaErrorStreamCaptureUnsupported;
  counters.syncs++;
  return cudaSuccess;
}
EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaDeviceSynchronize(); }
EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaDeviceSynchronize(); }
EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -5);
}
EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, next_id());
}
EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return answer(stream, next_id()); }
EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }
EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return answer(event, next_id()); }
// Long enough for an autotuner to be content with few repetitions.
EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return answer(milliseconds, 50);
}

// Graphs

EXPORT cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || capturing) return last_error = cudaErrorStreamCaptureUnsupported;
  capture_id = next_id();
  return answer(&capturing, stream);
}
EXPORT cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capturing = nullptr;
  return answer(graph, capture_id);
}
EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, stream && stream == capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}
EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long* id, cudaGraph_t* graph, const cudaGraphNode_t**,
                                            const cudaGraphEdgeData**, size_t*) {
  if (id) *id = capture_id;
  if (graph) answer(graph, capture_id);
  return cudaStreamIsCapturing(stream, status);
}
EXPORT cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* count) { return answer(count, 1); }
EXPORT cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t, unsigned long long) {
  return answer(ready, next_id());
}
EXPORT cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) {
  counters.graph_launches++;
  return cudaSuccess;
}

// Kernels

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024;
  kernel->ptxVersion = kernel->binaryVersion = architecture() == 89 ? 86 : architecture();
  kernel->numRegs = 32;
  kernel->maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  return cudaSuccess;
}
EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                          unsigned) {
  return answer(blocks, 2);
}
EXPORT cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared, cudaStream_t) {
  counters.launches++;
  unsigned threads = block.x * block.y * block.z;
  bool fits = grid.x && grid.y && grid.z && grid.y <= 65535 && grid.z <= 65535 && threads && threads <= 1024 &&
              shared <= size_t(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin));
  return fits ? cudaSuccess : last_error = cudaErrorInvalidConfiguration;
}

// What nvcc turns kernel<<<...>>>(...) into.

static thread_local struct {
  dim3 grid, block;
  size_t shared;
  void* stream;
} pushed;

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}
EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared;
  return answer(stream, pushed.stream);
}
EXPORT void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}
EXPORT cudaError_t __cudaGetKernel(void** kernel, const void* function) { return answer(kernel, function); }
EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared,
                                      cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}
