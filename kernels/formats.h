// The compact formats of masters and moments, stated once for any type V of floats and I of 32-bit
// integers, which wrap around. docs/checkpoint-format.md describes their bits.
//
// Like formulas.h, it has no guard and no namespace. A backend includes it after kernels/kernels.h,
// TESSERA_FORMULA and
//   I + - | I and I + - & int; left<N>(I), and right<N>(I), which shifts zeros in;
//   at_least(I, int), at_most(I, int) and below(I, int), which all take a sign;
//   has_any(I, int bits), choose(below(...) or has_any(...), I, I) and filled(like, int);
//   share_of(int whole, I), which rounds down and takes the low 16 bits as a fraction of 1;
//   bits_of(V) and float_of(I), which keep the bits; truncated(V) and converted(I), which do not.
//
// Note [Stochastic rounding]
// A float's bits grow with its magnitude, and evenly between two powers of two. Adding random bits
// to those that a format drops, and then dropping them, therefore rounds up with the probability
// that leaves the mean as it was. That never moves a value which the format holds, so state can be
// decoded and encoded again without a change.
//
// An element has 32 `random` bits. Its master takes the top ones, its first moment those from bit 8
// up, and its second the lowest, so two of them share only bits that count little for one.

inline constexpr int32_t kSignBit = INT32_MIN;
inline constexpr int32_t kInfinityBits = 0x7f800000;
inline constexpr int32_t kNanBits = 0x7fc00000;

// A value's *position* has the bits of the 16-bit float next to it towards zero, and then 16 more
// for its way to the next. For bf16 those are the value's own bits.

inline constexpr int32_t kFp16Rebias = (127 - 15) << 23;
inline constexpr int32_t kFp16NormalBits = kFp16Rebias + (1 << 23);
inline constexpr int32_t kFp16InfinityBits = kFp16Rebias + (31 << 23);

/// Without the sign. Nothing that is added to round it carries out of a NaN.
template <class V>
TESSERA_FORMULA auto position_of(const V& value, kernels::Dtype dtype) {
  auto size = at_most(bits_of(value) & INT32_MAX, kNanBits);
  if (dtype == kernels::Dtype::bf16) return size;
  const auto normal = left<3>(at_most(size, kFp16InfinityBits) - kFp16Rebias);
  const auto subnormal = truncated(0x1p40F * float_of(at_most(size, kFp16NormalBits)));
  return choose(below(size, kFp16NormalBits), subnormal,
                choose(below(size, kInfinityBits + 1), normal, filled(size, 0x7e00 << 16)));
}

template <class I>
TESSERA_FORMULA I magnitude_at(const I& position, kernels::Dtype dtype) {
  if (dtype == kernels::Dtype::bf16) return position;
  // fp32 has three bits fewer. Ties go to the even value, so that no master drifts.
  const I normal = right<3>(position + 3 + (right<3>(position) & 1)) + kFp16Rebias;
  return choose(below(position, 0x0400 << 16), bits_of(0x1p-40F * converted(position)),
                choose(below(position, 0x7c00 << 16), normal, normal + kFp16Rebias));
}

template <class V, class I>
TESSERA_FORMULA I weight_at(const I& position, const V& sign_of_this) {
  return right<16>(position | (bits_of(sign_of_this) & kSignBit));
}

/// The bits of a 16-bit master, which is the weight.
template <class V, class I>
TESSERA_FORMULA I master_in_16_bits(const V& value, kernels::Dtype dtype, const I& random) {
  return weight_at(position_of(value, dtype) + right<16>(random), value);
}

// A 24-bit master is the nearest 16-bit weight and a *correction* from -127 to 127, in steps of 257
// positions. These 255 steps span the way between two weights evenly, and none lies halfway, so the
// master rounds to its weight under any rule for ties. A weight that is 0 or not finite has no use
// for its correction, so an edit to such a value is exact.

/// The one nearest to a position whose low bits count from the halfway point before its weight.
template <class I>
TESSERA_FORMULA I correction_at(const I& offset) {
  return share_of(255, offset) - 127;
}

/// The weight's bits, and the correction.
template <class V, class I>
TESSERA_FORMULA std::array<I, 2> master_in_24_bits(const V& value, kernels::Dtype dtype,
                                                   const I& random) {
  const I within_a_step = share_of(257, right<16>(random));
  I position = position_of(value, dtype);
  if (dtype == kernels::Dtype::fp16) {  // Its least weight is large enough to lose updates.
    position = choose(below(position, 1 << 16), (position + right<16>(random)) & 1 << 16, position);
  }
  position = position + within_a_step + (0x8000 - 128);
  return {weight_at(position, value), correction_at(position)};
}

template <class I>
TESSERA_FORMULA auto master_of(const I& weight, const I& correction, kernels::Dtype dtype) {
  const I bits = left<16>(weight);
  const I own = bits & INT32_MAX;
  const int32_t infinity = dtype == kernels::Dtype::bf16 ? kInfinityBits : 0x7c00 << 16;
  // One comparison finds 0, which wraps around, and what is not finite.
  const I position = choose(below(own + INT32_MAX, kSignBit + (infinity - 1)),
                            own + left<8>(correction) + correction, own);
  return float_of(magnitude_at(position, dtype) | (bits & kSignBit));
}

// Moments need no care for a NaN, which reaches the master in the same update.

template <class I>
TESSERA_FORMULA I random_of_moment(const I& random, int slot) {
  return slot == 0 ? right<8>(random) : random;
}

/// The bits of a bf16.
template <class V, class I>
TESSERA_FORMULA I moment_in_16_bits(const V& value, int slot, const I& random) {
  return right<16>(bits_of(value) + (random_of_moment(random, slot) & 0xffff));
}

// An 8-bit moment is a float with 3 bits of mantissa, whose exponent counts from that of its block.
// The first moment has a sign and spans 16 powers of two, and below them it is 0. The second spans
// 32, which are the squares of those, and below them keeps its least value. So where a block cannot
// hold an element, that element's step shrinks, and never grows.

/// The bits of an fp32, of which the first 12 count. A second moment must not be negative.
template <class V, class I>
TESSERA_FORMULA I moment_in_12_bits(const V& value, int slot, const I& random) {
  return bits_of(value) + (random_of_moment(random, slot) & 0xfffff);
}

template <class I>
TESSERA_FORMULA I size_of_moment(const I& twelve_bits, int slot) {
  return slot == 0 ? twelve_bits & INT32_MAX : twelve_bits;
}

/// Of a block, from the `largest` of its sizes.
template <class I>
TESSERA_FORMULA I exponent_for(const I& largest, int slot) {
  return at_least(right<23>(largest) - (slot == 0 ? 15 : 31), 0);
}

/// `floor` is the block's exponent, shifted to its place in an fp32.
template <class I>
TESSERA_FORMULA I moment_in_8_bits(const I& twelve_bits, int slot, const I& floor) {
  const I code = right<20>(at_least(size_of_moment(twelve_bits, slot) - floor, 0));
  return slot == 0 ? code | (right<24>(twelve_bits) & 0x80) : code;
}

/// The first moment's `code` has its sign in all bits above the seventh.
template <class I>
TESSERA_FORMULA auto moment_of(const I& code, int slot, const I& floor) {
  if (slot != 0) return float_of(left<20>(code) + floor);
  const I bits = left<20>(code) & (kSignBit | 0x7f << 20);
  return float_of(choose(has_any(code, 0x7f), bits + floor, bits));
}
