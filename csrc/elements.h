// Tensors hold float32 or bfloat16, which is its upper half. Loads widen the latter, and stores round to it.
#pragma once

#include <algorithm>

#include "simd.h"

namespace qk::QK_SET {

// To the nearest, with ties to even, for one float or a vector.
template <class Integers, class Floats>
QK_INLINE Integers rounded(Floats value) {
  Integers bits;
  std::memcpy(&bits, &value, sizeof(bits));
  return (value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

struct BFloat16 {
  std::uint16_t bits;

  void operator=(float value) { bits = rounded<std::uint32_t>(value); }
  operator float() const {
    const std::uint32_t wide = std::uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &wide, sizeof(value));
    return value;
  }
};

// Calls `f` with a pointer of the tensor's own type.
template <class T, class F>
QK_INLINE void with_elements(const T& tensor, F f) {
  if (tensor.bfloat16) return f(static_cast<BFloat16*>(tensor.data));
  f(static_cast<float*>(tensor.data));
}

#if defined(__AVX512F__) && !defined(QK_SANITIZED)
QK_INLINE Vec load(const BFloat16* from, int count) {
  const __m256i halves = _mm256_maskz_loadu_epi16((1u << count) - 1, from);
  return Vec(Unsigned(_mm512_maskz_cvtepu16_epi32(0xffff, halves)) << 16);
}
QK_INLINE void store(BFloat16* to, Vec v, int count, bool) {
  const __m256i halves = _mm512_maskz_cvtepi32_epi16(0xffff, __m512i(rounded<Unsigned>(v)));
  _mm256_mask_storeu_epi16(to, (1u << count) - 1, halves);
}
#else
using Halves = std::uint16_t __attribute__((vector_size(2 * LANES)));

// The whole vector's copy has a constant size, and so is one instruction.
QK_INLINE void copy_halves(void* to, const void* from, int count) {
  count == LANES ? std::memcpy(to, from, sizeof(Halves)) : std::memcpy(to, from, count * sizeof(BFloat16));
}
QK_INLINE Vec load(const BFloat16* from, int count) {
  Halves halves{};
  copy_halves(&halves, from, count);
  return Vec(__builtin_convertvector(halves, Unsigned) << 16);
}
QK_INLINE void store(BFloat16* to, Vec v, int count, bool) {
  const Halves halves = __builtin_convertvector(rounded<Unsigned>(v), Halves);
  copy_halves(to, &halves, count);
}
#endif

template <class T>
__attribute__((noinline)) Vec load_one_by_one(const T* from, Index step, int count) {
  Vec v{};
  for (int i = 0; i < count; ++i) v[i] = from[i * step];
  return v;
}

// Steps of 0 come from `sum().backward()`, and steps of 2 from strided 1×1 layers.
template <class T>
QK_INLINE Vec load_spaced(const T* from, Index step, int count) {
  if (step == 0) return splat(*from);
  if (step != 2) return load_one_by_one(from, step, count);
  const int span = 2 * count - 1;
  return shuffle<Unzip<0>>(load(from, std::min(span, LANES)), load(from + LANES, std::max(span - LANES, 0)));
}

// A missing bias reads as zero, and ignores what is written.
inline float read(const Bias& bias, Index channel) {
  float value = 0;
  if (bias.data) with_elements(bias, [&](auto* data) { value = data[channel * bias.stride]; });
  return value;
}
inline void write(const Bias& bias, Index channel, float value) {
  if (bias.data) with_elements(bias, [&](auto* data) { data[channel * bias.stride] = value; });
}

// A pair is two bfloat16 in one lane. The planner chooses these instructions only if the processor has them.
#ifdef __AVX512F__
constexpr bool HAS_PAIRS = true;

template <int... I>
QK_INLINE Vec paired(Vec first, Vec second, std::integer_sequence<int, I...>) {
  __m512i halves;
  asm("vcvtne2ps2bf16 %2, %1, %0" : "=v"(halves) : "v"(second), "v"(first));
  return Vec(_mm512_permutexvar_epi16(__m512i(Bits{(I | (I + LANES) << 16)...}), halves));
}
QK_INLINE Vec paired(Vec first, Vec second) {
  return paired(first, second, std::make_integer_sequence<int, LANES>{});
}
// sum + a.first · b.first + a.second · b.second, in the time of one multiplication.
QK_INLINE Vec add_pairs(Vec sum, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
constexpr bool HAS_PAIRS = false;
inline Vec paired(Vec, Vec) { __builtin_trap(); }
inline Vec add_pairs(Vec, Vec, Vec) { __builtin_trap(); }
#endif

}  // namespace qk::QK_SET
