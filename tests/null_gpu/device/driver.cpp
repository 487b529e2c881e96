// CUDA's driver API, which Triton and the allocator's expandable segments use.
#include <cuda.h>
#include <dlfcn.h>

#include <string>

#include "device.h"

using namespace null_gpu;

template <class T, class Value>
static CUresult answer(T* place, Value value) {
  *place = T(value);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                                 CUdriverProcAddressQueryResult* found) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW);
  if (found) *found = CU_GET_PROC_ADDRESS_SUCCESS;
  return answer(function, dlsym(self, (std::string(name) + "_v2").c_str()) ?: dlsym(self, name));
}
// Libraries with a CUDA runtime linked into them ask for this, and give up when it is missing.
EXPORT CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }
EXPORT CUresult cuDriverGetVersion(int* version) { return answer(version, setting("NULL_DRIVER", CUDA_VERSION)); }

// Devices and contexts

EXPORT CUresult cuDeviceGet(CUdevice* device, int number) { return answer(device, number); }
EXPORT CUresult cuDeviceGetCount(int* count) { return answer(count, device_count()); }
EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer(value, attribute(which));
}
EXPORT CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, current_device); }
EXPORT CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, 16); }
EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return cuCtxGetCurrent(context); }
EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, device == current_device);
}

// Kernels

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) { return answer(module, next_id()); }
EXPORT CUresult cuModuleLoad(CUmodule* module, const char*) { return answer(module, next_id()); }
EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) { return answer(function, next_id()); }
EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
  return answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}
EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction, void**, void**) {
  counters.launches++;
  return CUDA_SUCCESS;
}
EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                               unsigned, CUstream, void**, void**) {
  return cuLaunchKernelEx(nullptr, function, nullptr, nullptr);
}

// Memory

EXPORT CUresult cuPointerGetAttribute(void* value, CUpointer_attribute, CUdeviceptr pointer) {
  return answer((CUdeviceptr*)value, pointer);
}
EXPORT CUresult cuMemGetAllocationGranularity(size_t* bytes, const CUmemAllocationProp*,
                                              CUmemAllocationGranularity_flags) {
  return answer(bytes, 2 << 20);
}
EXPORT CUresult cuMemAddressReserve(CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  return answer(address, address_space(bytes));
}
EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t bytes, const CUmemAllocationProp*,
                            unsigned long long) {
  new_handle(handle);
  return take_memory((void*)*handle, bytes) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}
EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  release_memory((void*)handle);
  return CUDA_SUCCESS;
}
