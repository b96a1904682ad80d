#include "threads.h"

#include <pthread.h>

#include <algorithm>
#include <exception>
#include <future>
#include <mutex>

namespace qk {
namespace {

using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
std::atomic<Parallel> openmp{nullptr};

// A forked child has the pool's records without its threads, and would wait for them forever.
[[maybe_unused]] const int at_fork = pthread_atfork(nullptr, nullptr, [] { openmp = nullptr; });

}  // namespace

void use_openmp(std::uintptr_t parallel) { openmp = reinterpret_cast<Parallel>(parallel); }

std::optional<Index> Jobs::next() {
  for (; emptied_ < shares_.size(); ++emptied_) {
    Share& share = shares_[(own_ + emptied_) % shares_.size()];
    if (Index job = share.next++; job < share.end) return job;
  }
  return std::nullopt;
}

void in_parallel(int threads, Index count, const std::function<void(Jobs&)>& worker) {
  const int team = std::clamp<Index>(count, 1, threads);
  std::vector<Jobs::Share> shares(team);
  for (int i = 0; i < team; ++i) {
    const Range range = Range{0, count}.piece(i, team);
    shares[i].next = range.begin;
    shares[i].end = range.end;
  }

  // An exception must not leave an OpenMP region.
  std::atomic<int> joined{0};
  std::exception_ptr failure;
  std::mutex failing;
  auto body = [&] {
    try {
      if (const int own = joined++; own < team) {
        Jobs jobs(shares, own);
        worker(jobs);
      }
    } catch (...) {
      const std::lock_guard<std::mutex> lock(failing);
      failure = std::current_exception();
    }
  };

  if (const Parallel parallel = openmp; parallel && team > 1) {
    // Always the full count: libgomp ends the threads that a smaller team leaves out.
    parallel([](void* data) { (*static_cast<decltype(body)*>(data))(); }, &body, threads, 0);
  } else {
    std::vector<std::future<void>> others;
    for (int i = 1; i < team; ++i) others.push_back(std::async(std::launch::async, body));
    body();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace qk
