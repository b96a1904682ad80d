#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>

namespace qk {
namespace {

constexpr std::size_t LINE = 64, HUGE_PAGE = 2 << 20;
#ifdef QK_SANITIZED
constexpr std::size_t MOST_KEPT = 0;  // each buffer gets its own guard zones
#else
constexpr std::size_t MOST_KEPT = 128 << 20;
#endif

struct Arena {
  Block block;
  std::size_t size = 0, used = 0, wanted = 0;
};
thread_local Arena arena;
std::atomic<std::size_t> peak{0};

constexpr std::size_t round_up(std::size_t n, std::size_t unit) { return (n + unit - 1) / unit * unit; }

Block allocate(std::size_t bytes, std::size_t alignment) {
  Block block(static_cast<char*>(std::aligned_alloc(alignment, bytes)));
  if (!block) throw std::bad_alloc();
  advise_huge_pages(block.get(), bytes);
#ifdef QK_SANITIZED
  std::memset(block.get(), 0xff, bytes);  // NaN, so that reading before writing shows
#endif
  return block;
}

}  // namespace

Scratch::Scratch() : start_(arena.used) {
  // The arena moves only while nothing points into it. Until then, what does not fit overflows.
  if (arena.used == 0 && arena.wanted > arena.size) {
    const std::size_t size = round_up(arena.wanted, HUGE_PAGE);
    arena.block = allocate(size, HUGE_PAGE);
    arena.size = size;
  }
}

Scratch::~Scratch() { arena.used = start_; }

void* Scratch::take_bytes(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::size_t offset = arena.used;
  arena.used += round_up(bytes, LINE);
  for (std::size_t seen = peak; seen < arena.used && !peak.compare_exchange_weak(seen, arena.used);) {
  }
  if (arena.used <= arena.size) return arena.block.get() + offset;
  if (arena.used <= MOST_KEPT) arena.wanted = std::max(arena.wanted, arena.used);
  return overflow_.emplace_back(allocate(arena.used - offset, LINE)).get();
}

std::size_t take_scratch_peak() { return peak.exchange(0); }

void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  const std::uintptr_t begin = round_up(address, HUGE_PAGE), end = (address + bytes) / HUGE_PAGE * HUGE_PAGE;
  if (begin >= end) return;
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#ifdef MADV_POPULATE_WRITE
  // The ends keep small pages, which cost less together than one fault at a time.
  static const std::uintptr_t page = sysconf(_SC_PAGESIZE);
  for (const auto& [from, to] :
       {std::pair(round_up(address, page), begin), std::pair(end, (address + bytes) / page * page)})
    if (from < to) madvise(reinterpret_cast<void*>(from), to - from, MADV_POPULATE_WRITE);
#endif
#endif
}

}  // namespace qk
