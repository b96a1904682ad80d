// Runs jobs on PyTorch's own OpenMP threads.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "problem.h"

namespace qk {

// Takes the address of GOMP_parallel in the runtime that PyTorch loaded. Linking a runtime here instead
// would add a second pool under another compiler. Without one, each call starts its own threads.
void use_openmp(std::uintptr_t parallel);

// Each thread takes jobs in order from a range of its own, which keeps threads off each other's pages,
// and then from the others' ranges.
class Jobs {
 public:
  struct alignas(64) Share {
    std::atomic<Index> next;
    Index end;
  };
  Jobs(std::vector<Share>& shares, int own) : shares_(shares), own_(own) {}
  std::optional<Index> next();

 private:
  std::vector<Share>& shares_;
  std::size_t own_, emptied_ = 0;
};

// Calls `worker` on up to `threads` threads, which take `count` jobs between them.
void in_parallel(int threads, Index count, const std::function<void(Jobs&)>& worker);

}  // namespace qk
