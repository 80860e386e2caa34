// What formulas.h and formats.h ask of a backend, for Highway's vectors.
//
// No guard: simd.cpp includes this once per instruction set, inside that set's namespace.

template <class V>
HWY_INLINE V filled(V /*like*/, hn::TFromV<V> scalar) {
  return hn::Set(hn::DFromV<V>(), scalar);
}

template <class V>
HWY_INLINE V operator*(hn::TFromV<V> scalar, V value) {
  return hn::Mul(filled(value, scalar), value);
}

template <class V>
HWY_INLINE V operator+(V value, hn::TFromV<V> scalar) {
  return hn::Add(value, filled(value, scalar));
}

template <class V>
HWY_INLINE V operator-(V value, hn::TFromV<V> scalar) {
  return hn::Sub(value, filled(value, scalar));
}

template <class V>
HWY_INLINE V operator&(V value, hn::TFromV<V> scalar) {
  return hn::And(value, filled(value, scalar));
}

template <class V>
HWY_INLINE V root(V value) {
  return hn::Sqrt(value);
}

template <class V>
HWY_INLINE V larger(V a, V b) {
  return hn::Max(a, b);
}

template <class V>
HWY_INLINE V sign_of(V value) {
  const hn::DFromV<V> d;
  return hn::IfThenElseZero(hn::Abs(value) > hn::Zero(d), hn::CopySign(hn::Set(d, 1), value));
}

template <class I>
HWY_INLINE I at_least(I value, int32_t least) {
  return hn::Max(value, filled(value, least));
}

template <class I>
HWY_INLINE I at_most(I value, int32_t most) {
  return hn::Min(value, filled(value, most));
}

template <class I>
HWY_INLINE auto below(I value, int32_t limit) {
  return hn::Lt(value, filled(value, limit));
}

template <class I>
HWY_INLINE auto has_any(I value, int32_t bits) {
  const hn::DFromV<I> d;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (hn::MaxLanes(d) == 16) {  // Highway takes two instructions.
    return hn::Mask<decltype(d)>{_mm512_test_epi32_mask(value.raw, filled(value, bits).raw)};
  } else
#endif
    return hn::Gt(value & bits, hn::Zero(d));
}

template <class I>
HWY_INLINE I share_of(int32_t whole, I fraction) {
#if HWY_TARGET == HWY_SCALAR
  return hn::ShiftRight<16>(whole * (fraction & 0xffff));
#else
  const hn::DFromV<I> d;
  const hn::Repartition<uint16_t, decltype(d)> halves;
  return hn::BitCast(
      d, hn::MulHigh(hn::BitCast(halves, fraction), hn::BitCast(halves, filled(fraction, whole))));
#endif
}

template <class Mask, class I>
HWY_INLINE I choose(Mask mask, I yes, I no) {
  return hn::IfThenElse(mask, yes, no);
}

template <int Bits, class I>
HWY_INLINE I left(I value) {
  return hn::ShiftLeft<Bits>(value);
}

template <int Bits, class I>
HWY_INLINE I right(I value) {
  const hn::DFromV<I> d;
  return hn::BitCast(d,
                     hn::ShiftRight<Bits>(hn::BitCast(hn::RebindToUnsigned<decltype(d)>(), value)));
}

template <class V>
HWY_INLINE auto bits_of(V value) {
  return hn::BitCast(hn::RebindToSigned<hn::DFromV<V>>(), value);
}

template <class I>
HWY_INLINE auto float_of(I bits) {
  return hn::BitCast(hn::RebindToFloat<hn::DFromV<I>>(), bits);
}

template <class V>
HWY_INLINE auto truncated(V value) {
  return hn::ConvertTo(hn::RebindToSigned<hn::DFromV<V>>(), value);
}

template <class I>
HWY_INLINE auto converted(I value) {
  return hn::ConvertTo(hn::RebindToFloat<hn::DFromV<I>>(), value);
}
