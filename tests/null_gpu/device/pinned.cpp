// Registered host memory, and whether it has been unmapped since.
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

#include "device.h"

namespace null_gpu {

struct Range {
  size_t bytes;
  bool is_unmapped;
};

// Made on first use and never destroyed, because munmap is called from the process's start to its end.
static std::map<const char*, Range>& ranges() {
  static auto* all = new std::map<const char*, Range>;
  return *all;
}
static std::recursive_mutex ranges_lock;

template <class Visit>
static void each_overlapping(const void* address, size_t bytes, Visit visit) {
  if (!counters.pinned_bytes) return;
  std::lock_guard guard(ranges_lock);
  auto first = (const char*)address;
  for (auto& [start, range] : ranges())
    if (start < first + bytes && first < start + range.bytes) visit(range);
}

bool pin(void* address, size_t bytes) {
  std::lock_guard guard(ranges_lock);
  bool is_free = true;
  each_overlapping(address, bytes, [&](Range&) { is_free = false; });
  if (!is_free) return false;
  ranges()[(const char*)address] = {bytes, false};
  counters.pinned_bytes += bytes;
  return true;
}

bool unpin(void* address) {
  std::lock_guard guard(ranges_lock);
  auto entry = ranges().extract((const char*)address);
  if (entry) counters.pinned_bytes -= entry.mapped().bytes;
  return bool(entry);
}

void abort_if_stale(const void* address, size_t bytes) {
  each_overlapping(address, bytes, [](Range& range) {
    if (!range.is_unmapped) return;
    fputs("null GPU: a copy touches host memory that was unmapped while it was registered\n", stderr);
    abort();
  });
}

}  // namespace null_gpu

// This library is preloaded, so it stands in for the C library's.
EXPORT int munmap(void* address, size_t bytes) {
  null_gpu::each_overlapping(address, bytes, [](null_gpu::Range& range) { range.is_unmapped = true; });
  return syscall(SYS_munmap, address, bytes);
}
