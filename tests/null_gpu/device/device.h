// What the stand-ins for CUDA's libraries share: the card, its memory, and the counters that tests read.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#define EXPORT extern "C"

namespace null_gpu {

// Read at each call, so that a forked process can choose its own card.
long setting(const char* name, long otherwise);
inline int device_count() { return setting("NULL_COUNT", 1); }
inline int architecture() { return setting("NULL_SM", 90); }
inline size_t capacity() { return size_t(setting("NULL_MIB", 81559)) << 20; }

int attribute(int which);
extern thread_local int current_device;

// As with the real driver, a process that was forked after CUDA had started cannot use it.
bool start();

// Device memory is address space that nothing may touch, so a full-size model costs the host nothing.
void* address_space(size_t bytes);
bool take_memory(void* key, size_t bytes);
void release_memory(void* key);
size_t free_memory();

// Host memory that is registered with CUDA. Both return false where the real calls fail.
bool pin(void* address, size_t bytes);
bool unpin(void* address);
// A real card would silently copy the pages that were there when the range was registered.
void abort_if_stale(const void* address, size_t bytes);

struct Counters {
  std::atomic<long> syncs, launches, graph_launches, cudnn_plans, pinned_bytes;
};
extern Counters counters;

intptr_t next_id();
template <class Handle>
void new_handle(Handle* handle) {
  *handle = Handle(next_id());
}

}  // namespace null_gpu
