// NCCL. Nothing is sent. With NULL_LOG=PREFIX each call is written to PREFIX.RANK, for collectives.py to compare.
#include <nccl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>

#include "device.h"

using namespace null_gpu;

struct ncclComm {
  long id;
  int size, rank, splits = 0;
};

static FILE* open_log() {
  const char* prefix = getenv("NULL_LOG");
  return prefix ? fopen((prefix + ("." + std::to_string(setting("RANK", 0)))).c_str(), "w") : nullptr;
}

static ncclResult_t record(const char* call, ncclComm_t group, size_t count = 0, int type = 0, int peer = -1) {
  static FILE* log = open_log();
  if (log) {
    fprintf(log, "%lx %d %d %s %zu %d %d\n", group->id, group->size, group->rank, call, count, type, peer);
    fflush(log);
  }
  return ncclSuccess;
}

template <class T>
static ncclResult_t answer(T* place, T value) {
  *place = value;
  return ncclSuccess;
}

EXPORT ncclResult_t ncclGetVersion(int* version) { return answer(version, NCCL_VERSION_CODE); }
EXPORT ncclResult_t ncclGetUniqueId(ncclUniqueId* unique) {
  long id = std::chrono::system_clock::now().time_since_epoch().count() ^ long(getpid()) << 40;
  *unique = {};
  memcpy(unique, &id, sizeof id);
  return ncclSuccess;
}
EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* group, int size, ncclUniqueId unique, int rank) {
  *group = new ncclComm{0, size, rank};
  memcpy(&(*group)->id, &unique, sizeof(long));
  return record("init", *group);
}
EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* group, int size, ncclUniqueId unique, int rank, ncclConfig_t*) {
  return ncclCommInitRank(group, size, unique, rank);
}
// As in the real one, all ranks of the parent must take part. They meet in a temporary file.
EXPORT ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* group, ncclConfig_t*) {
  record("split", parent);
  std::string name = "null-nccl-" + std::to_string(parent->id) + "-" + std::to_string(parent->splits++);
  auto path = std::filesystem::temp_directory_path() / name;
  std::ofstream(path, std::ios::app) << color << " " << key << " " << parent->rank << std::endl;
  ncclComm child{long(std::hash<std::string>()(name + "-" + std::to_string(color))), 0, 0};
  for (int arrived = 0; arrived < parent->size; usleep(1000)) {
    std::ifstream members(path);
    arrived = child.size = child.rank = 0;
    for (int other_color, other_key, other_rank; members >> other_color >> other_key >> other_rank; arrived++) {
      child.size += other_color == color;
      child.rank += other_color == color && std::pair(other_key, other_rank) < std::pair(key, parent->rank);
    }
  }
  *group = color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm(child);
  return *group ? record("init", *group) : ncclSuccess;
}
EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return answer(error, ncclSuccess); }
EXPORT ncclResult_t ncclCommCount(const ncclComm_t group, int* size) { return answer(size, group->size); }
EXPORT ncclResult_t ncclCommUserRank(const ncclComm_t group, int* rank) { return answer(rank, group->rank); }

EXPORT ncclResult_t ncclAllReduce(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t group,
                                  cudaStream_t) {
  return record("allreduce", group, count, type);
}
EXPORT ncclResult_t ncclReduce(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t, int root,
                               ncclComm_t group, cudaStream_t) {
  return record("reduce", group, count, type, root);
}
EXPORT ncclResult_t ncclAllGather(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t group,
                                  cudaStream_t) {
  return record("allgather", group, count, type);
}
EXPORT ncclResult_t ncclReduceScatter(const void*, void*, size_t count, ncclDataType_t type, ncclRedOp_t,
                                      ncclComm_t group, cudaStream_t) {
  return record("reducescatter", group, count, type);
}
EXPORT ncclResult_t ncclBcast(void*, size_t count, ncclDataType_t type, int root, ncclComm_t group, cudaStream_t) {
  return record("broadcast", group, count, type, root);
}
EXPORT ncclResult_t ncclBroadcast(const void*, void*, size_t count, ncclDataType_t type, int root, ncclComm_t group,
                                  cudaStream_t) {
  return record("broadcast", group, count, type, root);
}
EXPORT ncclResult_t ncclAlltoAll(const void*, void*, size_t count, ncclDataType_t type, ncclComm_t group,
                                 cudaStream_t) {
  return record("alltoall", group, count, type);
}
EXPORT ncclResult_t ncclSend(const void*, size_t count, ncclDataType_t type, int peer, ncclComm_t group, cudaStream_t) {
  return record("send", group, count, type, peer);
}
EXPORT ncclResult_t ncclRecv(void*, size_t count, ncclDataType_t type, int peer, ncclComm_t group, cudaStream_t) {
  return record("recv", group, count, type, peer);
}

// Newer releases have each collective once more, with settings as a last argument, which makes no difference here.
#define WITH_SETTINGS(call) asm(".globl " #call "Config\n.set " #call "Config, " #call);
WITH_SETTINGS(ncclAllReduce)
WITH_SETTINGS(ncclReduce)
WITH_SETTINGS(ncclAllGather)
WITH_SETTINGS(ncclReduceScatter)
WITH_SETTINGS(ncclBroadcast)
WITH_SETTINGS(ncclAlltoAll)
