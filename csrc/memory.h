// Scratch memory that outlives a call, and huge pages for results: page faults cost more than small kernels.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <vector>

namespace qk {

#if defined(__SANITIZE_ADDRESS__)
#define QK_SANITIZED 1
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define QK_SANITIZED 1
#endif
#endif

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};
using Block = std::unique_ptr<char, Free>;

// Uninitialised memory from the calling thread's arena, given back when this goes out of scope.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  template <class T>
  T* take(std::size_t count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  void* take_bytes(std::size_t bytes);
  std::size_t start_;
  std::vector<Block> overflow_;
};

// The most scratch that any one thread has held since the last call of this.
std::size_t take_scratch_peak();

void advise_huge_pages(void* memory, std::size_t bytes);

}  // namespace qk
