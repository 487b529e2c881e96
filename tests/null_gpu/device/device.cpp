#include "device.h"

#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <map>
#include <mutex>

namespace null_gpu {

thread_local int current_device;
Counters counters;

static std::mutex memory_lock;
static size_t used;
// Never destroyed, because torch still frees memory while the process exits.
static auto& allocations = *new std::map<void*, size_t>;

long setting(const char* name, long otherwise) {
  const char* value = getenv(name);
  return value ? atol(value) : otherwise;
}

bool start() {
  static const pid_t first_user = getpid();
  return first_user == getpid();
}

intptr_t next_id() {
  static std::atomic<intptr_t> last{0x1000};
  return last += 16;
}

void* address_space(size_t bytes) {
  const size_t alignment = 2 << 20;
  void* start = mmap(nullptr, bytes + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return (void*)((size_t(start) + alignment - 1) & ~(alignment - 1));
}

// NULL_TAKEN_MIB stands for what the CUDA context and NCCL take on a real card.
size_t free_memory() { return capacity() - (size_t(setting("NULL_TAKEN_MIB", 0)) << 20) - used; }

bool take_memory(void* key, size_t bytes) {
  std::lock_guard guard(memory_lock);
  if (bytes > free_memory()) return false;
  used += allocations[key] = bytes;
  return true;
}

void release_memory(void* key) {
  std::lock_guard guard(memory_lock);
  if (auto entry = allocations.extract(key)) used -= entry.mapped();
}

// Triton and the attention kernels choose their tiles by this.
static int shared_memory_per_block() {
  int sm = architecture();
  return sm >= 90 && sm < 120 ? 232448 : sm == 80 ? 166912 : sm > 80 ? 101376 : 65536;
}

// An H100's, but for the architecture and its shared memory.
int attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return architecture() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return architecture() % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return shared_memory_per_block();
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_memory_per_block() + 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 2619000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

}  // namespace null_gpu

EXPORT long null_syncs() { return null_gpu::counters.syncs; }
EXPORT long null_launches() { return null_gpu::counters.launches; }
EXPORT long null_cudnn_plans() { return null_gpu::counters.cudnn_plans; }
EXPORT long null_pinned_bytes() { return null_gpu::counters.pinned_bytes; }
EXPORT long null_graph_launches() { return null_gpu::counters.graph_launches; }
