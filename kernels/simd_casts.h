// Loads and stores of fp32 vectors in any Dtype. Highway's own 16-bit casts cannot serve: some
// truncate, and those without hardware support lose infinities and NaN.
//
// No guard: simd.cpp includes this once per instruction set, inside that set's namespace.

template <class D>
using Ints = hn::RebindToSigned<D>;
template <class D>
using Shorts = hn::Rebind<uint16_t, D>;

struct Bf16 {
  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, hn::Vec<Shorts<D>> bits) {
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
  }

  template <class D>
  static HWY_INLINE hn::Vec<Shorts<D>> narrow(D /*d*/, hn::Vec<D> value) {
    const hn::RebindToUnsigned<D> du;
    const auto bits = hn::BitCast(du, value);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(du, 1));
    const auto nearest = hn::ShiftRight<16>(bits + hn::Set(du, 0x7fff) + odd);
    const auto is_nan = hn::RebindMask(du, hn::IsNaN(value));
    return hn::TruncateTo(Shorts<D>(), hn::IfThenElse(is_nan, hn::Set(du, 0x7fc0), nearest));
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

struct Fp16 {
  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, hn::Vec<Shorts<D>> bits) {
    return hn::PromoteTo(d, hn::BitCast(hn::Rebind<hwy::float16_t, D>(), bits));
  }

  template <class D>
  static HWY_INLINE hn::Vec<Shorts<D>> narrow(D /*d*/, hn::Vec<D> value) {
    return hn::BitCast(Shorts<D>(), hn::DemoteTo(hn::Rebind<hwy::float16_t, D>(), value));
  }
};

#else

struct Fp16 {
  static constexpr int kExtraBits = 23 - 10;        // Of fp32's mantissa.
  static constexpr int kRebias = (127 - 15) << 23;  // Between the two exponents.
  static constexpr int kSmallestNormal = 0x0400;
  static constexpr int kInfinity = 0x7c00;
  static constexpr int kNan = 0x7e00;
  static constexpr int kSign = 0x8000;

  template <class D>
  static HWY_INLINE hn::Vec<D> widen(D d, hn::Vec<Shorts<D>> bits) {
    const Ints<D> di;
    const auto wide = hn::PromoteTo(di, bits);
    const auto size = hn::And(wide, hn::Set(di, kSign - 1));
    // Rebiasing twice takes fp16's largest exponent to fp32's.
    const auto rebias = hn::IfThenElse(size < hn::Set(di, kInfinity), hn::Set(di, kRebias),
                                       hn::Set(di, 2 * kRebias));
    const auto subnormal = hn::BitCast(di, hn::ConvertTo(d, size) * hn::Set(d, 0x1p-24F));
    const auto magnitude = hn::IfThenElse(size < hn::Set(di, kSmallestNormal), subnormal,
                                          hn::ShiftLeft<kExtraBits>(size) + rebias);
    return hn::BitCast(d, hn::Or(magnitude, hn::ShiftLeft<16>(hn::Xor(wide, size))));
  }

  template <class D>
  static HWY_INLINE hn::Vec<Shorts<D>> narrow(D d, hn::Vec<D> value) {
    const Ints<D> di;
    const auto size = hn::Abs(value);
    const auto bits = hn::BitCast(di, size);
    const auto odd = hn::And(hn::ShiftRight<kExtraBits>(bits), hn::Set(di, 1));
    const auto normal = hn::ShiftRight<kExtraBits>(bits + hn::Set(di, 0x0fff - kRebias) + odd);
    // Floats from 0.5 up are spaced like fp16's subnormals, so the addition does the rounding.
    const auto half = hn::Set(d, 0.5F);
    const auto subnormal = hn::BitCast(di, size + half) - hn::BitCast(di, half);
    auto result = hn::IfThenElse(hn::RebindMask(di, size < hn::Set(d, 0x1p-14F)), subnormal,
                                 hn::Min(normal, hn::Set(di, kInfinity)));
    result = hn::IfThenElse(hn::RebindMask(di, hn::IsNaN(value)), hn::Set(di, kNan), result);
    const auto negative = hn::And(hn::ShiftRight<16>(hn::BitCast(di, value)), hn::Set(di, kSign));
    return hn::DemoteTo(Shorts<D>(), hn::Or(result, negative));
  }
};

#endif

template <class D>
HWY_INLINE hn::Vec<D> load(D d, Input from, int64_t at) {
  if (from.dtype == Dtype::fp32) return hn::LoadU(d, static_cast<const float*>(from.data) + at);
  const auto bits = hn::LoadU(Shorts<D>(), static_cast<const uint16_t*>(from.data) + at);
  return from.dtype == Dtype::bf16 ? Bf16::widen(d, bits) : Fp16::widen(d, bits);
}

template <class D>
HWY_INLINE void store(D d, hn::Vec<D> value, Output to, int64_t at) {
  if (to.dtype == Dtype::fp32) return hn::StoreU(value, d, static_cast<float*>(to.data) + at);
  const auto bits = to.dtype == Dtype::bf16 ? Bf16::narrow(d, value) : Fp16::narrow(d, value);
  hn::StoreU(bits, Shorts<D>(), static_cast<uint16_t*>(to.data) + at);
}

/// What a store in `dtype` and a load would make of `value`.
template <class D>
HWY_INLINE hn::Vec<D> round_to(D d, hn::Vec<D> value, Dtype dtype) {
  if (dtype == Dtype::fp32) return value;
  return dtype == Dtype::bf16 ? Bf16::widen(d, Bf16::narrow(d, value))
                              : Fp16::widen(d, Fp16::narrow(d, value));
}
