// Fetches what a box will soon touch while the arithmetic runs. A box is many short spans far apart, which
// the hardware's own prefetcher picks up too late.
#pragma once

#include <algorithm>

#include "simd.h"

namespace qk::QK_SET {

class Prefetcher {
 public:
  void clear() { spans_.clear(), next_ = 0, at_ = end_ = 0; }

  template <class T>
  void add(const T* begin, Index count) {
    const auto address = reinterpret_cast<std::uintptr_t>(begin);
    spans_.push_back({address / LINE * LINE, address + count * sizeof(T)});
  }

  // Asks for as many lines as memory delivers in `cycles`. More would stall the arithmetic.
  QK_INLINE void advance(int cycles) {
    for (std::uintptr_t bytes = (cycles / CYCLES_PER_LINE + 1) * LINE; bytes;) {
      if (at_ >= end_) {
        if (next_ == spans_.size()) return;
        at_ = spans_[next_].first, end_ = spans_[next_++].second;
      }
      std::uintptr_t at = at_;
      for (const auto stop = std::min(end_, at + bytes); at < stop; at += LINE)
        __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
      bytes -= at - at_, at_ = at;
    }
  }

 private:
  static constexpr std::uintptr_t LINE = 64, CYCLES_PER_LINE = 12;
  std::vector<std::pair<std::uintptr_t, std::uintptr_t>> spans_;
  std::size_t next_ = 0;
  std::uintptr_t at_ = 0, end_ = 0;
};

}  // namespace qk::QK_SET
