// The vector type of the instruction set being compiled. All that differs between the sets is here.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "memory.h"
#include "problem.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define QK_INLINE inline __attribute__((always_inline))
#define QK_LAMBDA __attribute__((always_inline))

namespace qk::QK_SET {

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 15;  // with no fused multiply-add, one more holds the product
#endif

using Vec = float __attribute__((vector_size(4 * LANES)));
using Bits = std::int32_t __attribute__((vector_size(4 * LANES)));
using Unsigned = std::uint32_t __attribute__((vector_size(4 * LANES)));
typedef float LooseVec __attribute__((vector_size(4 * LANES), aligned(4)));  // clang ignores this in `using`

// Calls f(0) … f(N - 1) with constants, so that arrays of vectors stay in registers.
template <class F, int... I>
QK_INLINE void unroll(F f, std::integer_sequence<int, I...>) {
  (f(std::integral_constant<int, I>{}), ...);
}
template <int N, class F>
QK_INLINE void unroll(F f) {
  unroll(f, std::make_integer_sequence<int, N>{});
}

// Hides a pointer's origin. Otherwise the compiler works out a tile's many addresses before its loop,
// and spills them.
template <class T>
QK_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

QK_INLINE Vec splat(float value) { return value - Vec{}; }

// PARTS floats, repeated to fill a vector.
template <int PARTS>
QK_INLINE Vec repeat(const float* from) {
  if constexpr (PARTS == 1) return splat(*from);
  if constexpr (PARTS == LANES) return *reinterpret_cast<const LooseVec*>(from);
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(0xffff, _mm_load_ps(from));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
  return *reinterpret_cast<const Vec*>(from);
#endif
}

QK_INLINE bool is_zero(Vec v) {
#if defined(__AVX512F__)
  return !_mm512_cmp_ps_mask(v, Vec{}, _CMP_NEQ_UQ);
#elif defined(__AVX2__)
  return !_mm256_movemask_ps(Vec(v != 0));
#else
  const Bits set = v != 0;
  return !(set[0] | set[1] | set[2] | set[3]);
#endif
}

// A comparison's result as a bit for each lane, and back.
QK_INLINE unsigned to_flags(Bits set) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(set), __m512i(set));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(Vec(set));
#else
  return (set[0] & 1) | (set[1] & 2) | (set[2] & 4) | (set[3] & 8);
#endif
}
template <int... I>
QK_INLINE Bits from_flags(int flags, std::integer_sequence<int, I...>) {
  return (Bits{1 << I...} & flags) != 0;
}
QK_INLINE Bits from_flags(int flags) { return from_flags(flags, std::make_integer_sequence<int, LANES>{}); }

// A vector's lanes in float64.
struct Wide {
  using Half = double __attribute__((vector_size(4 * LANES)));
  Half low{}, high{};

  Wide() = default;
  QK_INLINE explicit Wide(Vec v) {
#if defined(__AVX512F__)
    low = _mm512_maskz_cvtps_pd(0xff, __m256(_mm512_maskz_extractf64x4_pd(0xf, __m512d(v), 0)));
    high = _mm512_maskz_cvtps_pd(0xff, __m256(_mm512_maskz_extractf64x4_pd(0xf, __m512d(v), 1)));
#elif defined(__AVX2__)
    low = _mm256_cvtps_pd(_mm256_castps256_ps128(v)), high = _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1));
#else
    low = Half{v[0], v[1]}, high = Half{v[2], v[3]};
#endif
  }
  QK_INLINE void add(const Wide& a) { low += a.low, high += a.high; }
  QK_INLINE void add(const Wide& a, const Wide& b) { low += a.low * b.low, high += a.high * b.high; }
  double operator[](int lane) const { return lane < LANES / 2 ? low[lane] : high[lane - LANES / 2]; }
};

// Loads and stores of the first `count` lanes. AddressSanitizer cannot see masked ones, so it gets copies.
#if defined(__AVX512F__) && !defined(QK_SANITIZED)
QK_INLINE Vec load_some(const float* from, int count) {
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
}
QK_INLINE void store_some(float* to, Vec v, int count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, v); }
#elif defined(__AVX2__) && !defined(QK_SANITIZED)
QK_INLINE __m256i first_lanes(int count) { return __m256i(Bits{0, 1, 2, 3, 4, 5, 6, 7} < count); }
QK_INLINE Vec load_some(const float* from, int count) { return _mm256_maskload_ps(from, first_lanes(count)); }
QK_INLINE void store_some(float* to, Vec v, int count) { _mm256_maskstore_ps(to, first_lanes(count), v); }
#else
QK_INLINE Vec load_some(const float* from, int count) {
  Vec v{};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}
QK_INLINE void store_some(float* to, Vec v, int count) { std::memcpy(to, &v, count * sizeof(float)); }
#endif

QK_INLINE Vec load(const float* from, int count) {
  if (count < LANES) return load_some(from, count);
  Vec v = *reinterpret_cast<const LooseVec*>(from);
#ifdef __AVX2__
  asm("" : "+v"(v));  // or GCC loads it again for each shuffle, and it may straddle two cache lines
#endif
  return v;
}

// Streaming pays only for whole cache lines, which narrower vectors do not fill.
QK_INLINE void store(float* to, Vec v, int count, [[maybe_unused]] bool stream) {
  if (count < LANES) return store_some(to, v, count);
#if defined(__AVX512F__) && !defined(QK_SANITIZED)
  if (stream && reinterpret_cast<std::uintptr_t>(to) % sizeof(Vec) == 0) return _mm512_stream_ps(to, v);
#endif
  *reinterpret_cast<LooseVec*>(to) = v;
}

QK_INLINE void finish_streaming() {
#ifdef __AVX512F__
  _mm_sfence();
#endif
}

// Lane i of the result is lane Order::at(i) of `a` and `b` laid end to end.
template <class Order, int... I>
QK_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::at(I)...);
#else
  return __builtin_shuffle(a, b, Bits{Order::at(I)...});
#endif
}
template <class Order>
QK_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Order>(a, b, std::make_integer_sequence<int, LANES>{});
}

// Lane i of the result is lane which[i].
QK_INLINE Vec permute(Vec v, Bits which) {
#if defined(__AVX512F__)
  return _mm512_maskz_permutexvar_ps(0xffff, __m512i(which), v);
#elif defined(__AVX2__)
  return _mm256_permutevar8x32_ps(v, __m256i(which));
#else
  return Vec{v[which[0]], v[which[1]], v[which[2]], v[which[3]]};
#endif
}

template <int BITS>
struct Flip {
  static constexpr int at(int i) { return i ^ BITS; }
};
template <int HALF>
struct Zip {
  static constexpr int at(int i) { return i % 2 * LANES + HALF * LANES / 2 + i / 2; }
};
template <int ODD>
struct Unzip {
  static constexpr int at(int i) { return 2 * i + ODD; }
};
template <int BIT, int HIGH>
struct Exchange {
  static constexpr int at(int i) { return (i & BIT ? LANES : 0) + (i & ~BIT) + HIGH * BIT; }
};

template <int BIT = 1>
QK_INLINE void transpose(Vec (&v)[LANES]) {
  unroll<LANES>([&](auto i) QK_LAMBDA {
    if constexpr (!(i & BIT)) {
      const Vec a = v[i], b = v[i + BIT];
      v[i] = shuffle<Exchange<BIT, 0>>(a, b), v[i + BIT] = shuffle<Exchange<BIT, 1>>(a, b);
    }
  });
  if constexpr (2 * BIT < LANES) transpose<2 * BIT>(v);
}

// (r r …) (i i …) (j j …) (k k …) to (r i j k r i j k …), and back.
QK_INLINE void interleave(Vec (&)[1]) {}
QK_INLINE void interleave(Vec (&v)[2]) {
  const Vec a = v[0], b = v[1];
  v[0] = shuffle<Zip<0>>(a, b), v[1] = shuffle<Zip<1>>(a, b);
}
QK_INLINE void interleave(Vec (&v)[4]) {
  unroll<2>([&](auto) QK_LAMBDA {
    const Vec a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = shuffle<Zip<0>>(a, c), v[1] = shuffle<Zip<1>>(a, c);
    v[2] = shuffle<Zip<0>>(b, d), v[3] = shuffle<Zip<1>>(b, d);
  });
}
QK_INLINE void separate(Vec (&)[1]) {}
QK_INLINE void separate(Vec (&v)[2]) {
  const Vec a = v[0], b = v[1];
  v[0] = shuffle<Unzip<0>>(a, b), v[1] = shuffle<Unzip<1>>(a, b);
}
QK_INLINE void separate(Vec (&v)[4]) {
  unroll<2>([&](auto) QK_LAMBDA {
    const Vec a = v[0], b = v[1], c = v[2], d = v[3];
    v[0] = shuffle<Unzip<0>>(a, b), v[2] = shuffle<Unzip<1>>(a, b);
    v[1] = shuffle<Unzip<0>>(c, d), v[3] = shuffle<Unzip<1>>(c, d);
  });
}

}  // namespace qk::QK_SET
