// The update's loops. Branches here and in the formulas go the same way throughout a job, and a
// loop for each of their combinations would take minutes to compile.
//
// No guard: simd.cpp includes this once per instruction set, inside that set's namespace.

template <class D>
HWY_INLINE hn::Vec<D> edited(D d, hn::Vec<D> master, Output weights, int64_t at) {
  const Ints<D> di;
  const auto stored = load(d, {weights.data, weights.dtype}, at);
  const auto same = hn::BitCast(di, stored) == hn::BitCast(di, round_to(d, master, weights.dtype));
  return hn::IfThenElse(hn::RebindMask(d, same), master, stored);
}

template <class D>
HWY_INLINE hn::Vec<D> load_gradient(D d, const PreparedUpdate& job, int64_t at) {
  return job.gradient_scale * (job.gradient_weight * load(d, job.gradient, at));
}

template <class D>
HWY_INLINE hn::Vec<D> load_full_master(D d, const PreparedUpdate& job, int64_t at) {
  const auto master = hn::LoadU(d, job.master + at);
  return job.adopt_edits ? edited(d, master, job.weights, at) : master;
}

template <class D>
HWY_INLINE void store_full_master(D d, hn::Vec<D> master, const PreparedUpdate& job, int64_t at) {
  hn::StoreU(master, d, job.master + at);
  if (job.weights.data != nullptr) store(d, master, job.weights, at);
}

template <class D>
HWY_INLINE State<hn::Vec<D>> load_full_state(D d, const PreparedUpdate& job, int64_t at) {
  State<hn::Vec<D>> state;
  HWY_UNROLL(3)
  for (int slot = 0; slot < kStateSlots; ++slot) {
    state[slot] = job.state[slot] != nullptr ? load(d, {job.state[slot]}, at) : hn::Zero(d);
  }
  return state;
}

template <class D>
HWY_INLINE void store_full_state(D d, const State<hn::Vec<D>>& state, const PreparedUpdate& job,
                                 int64_t at) {
  HWY_UNROLL(3)
  for (int slot = 0; slot < kStateSlots; ++slot) {
    if (job.state[slot] != nullptr) store(d, state[slot], {job.state[slot]}, at);
  }
}

template <class D, class RuleScalars>
HWY_INLINE void update_at(D d, const RuleScalars& scalars, const PreparedUpdate& job, int64_t at) {
  auto state = load_full_state(d, job, at);
  const auto master =
      next_weight(scalars, load_full_master(d, job, at), load_gradient(d, job, at), state);
  store_full_master(d, master, job, at);
  store_full_state(d, state, job, at);
}

template <class RuleScalars>
HWY_NOINLINE void update_full(const RuleScalars& rule, const PreparedUpdate& shared, int64_t at,
                              int64_t end) {
  // No store can alias these copies, so they stay in registers.
  const RuleScalars scalars = rule;
  const PreparedUpdate job = shared;
  for (; at + kLanes <= end; at += kLanes) update_at(Body(), scalars, job, at);
  for (; at < end; ++at) update_at(Tail(), scalars, job, at);
}

// Compact state.

template <class Stored, class D>
HWY_INLINE hn::Vec<Ints<D>> load_ints(D /*d*/, const void* from, int64_t at) {
  const auto stored = hn::LoadU(hn::Rebind<Stored, D>(), static_cast<const Stored*>(from) + at);
  return hn::PromoteTo(Ints<D>(), stored);
}

template <class Stored, class D>
HWY_INLINE void store_ints(D /*d*/, hn::Vec<Ints<D>> values, void* to, int64_t at) {
  const hn::Rebind<Stored, D> stored;
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
  if constexpr (hn::MaxLanes(D()) == 16 && sizeof(Stored) == 1) {  // Highway takes three shuffles.
    return _mm512_mask_cvtepi32_storeu_epi8(static_cast<Stored*>(to) + at, 0xffff, values.raw);
  }
#endif
  hn::StoreU(hn::TruncateTo(stored, hn::BitCast(hn::RebindToUnsigned<D>(), values)), stored,
             static_cast<Stored*>(to) + at);
}

template <class D>
HWY_INLINE hn::Vec<D> load_master(D d, const PreparedUpdate& job, int64_t at) {
  if (job.master_bits == 32) return load_full_master(d, job, at);
  if (job.master_bits == 16) return load(d, {job.weights.data, job.weights.dtype}, at);
  return master_of(load_ints<uint16_t>(d, job.weights.data, at),
                   load_ints<int8_t>(d, job.corrections, at), job.weights.dtype);
}

template <class D>
HWY_INLINE void store_master(D d, hn::Vec<D> master, hn::Vec<Ints<D>> random,
                             const PreparedUpdate& job, int64_t at) {
  if (job.master_bits == 32) return store_full_master(d, master, job, at);
  if (job.master_bits == 16) {
    const auto weight = master_in_16_bits(master, job.weights.dtype, random);
    return store_ints<uint16_t>(d, weight, job.weights.data, at);
  }
  const auto [weight, correction] = master_in_24_bits(master, job.weights.dtype, random);
  store_ints<uint16_t>(d, weight, job.weights.data, at);
  store_ints<uint8_t>(d, correction, job.corrections, at);
}

/// The largest of the even lanes and of the odd ones.
template <class D>
HWY_INLINE std::array<int32_t, 2> largest_of_pairs(D /*d*/, hn::Vec<D> pairs) {
  if constexpr (hn::MaxLanes(D()) == 2) {
    std::array<int32_t, 2> both;
    hn::StoreU(pairs, D(), both.data());
    return both;
  } else {
    const hn::Half<D> half;
    return largest_of_pairs(half, Max(LowerHalf(half, pairs), UpperHalf(half, pairs)));
  }
}

/// The largest lane of each, for about the cost of one.
template <class D>
HWY_INLINE std::array<int32_t, 2> largest_lanes(D d, hn::Vec<D> first, hn::Vec<D> second) {
  if constexpr (hn::MaxLanes(D()) == 1) {
    return {hn::GetLane(first), hn::GetLane(second)};
  } else {
    return largest_of_pairs(
        d, hn::Max(hn::OddEven(second, first), hn::Reverse2(d, hn::OddEven(first, second))));
  }
}

template <int MomentBits, class D>
HWY_INLINE hn::Vec<D> load_moment(D d, const PreparedUpdate& job, int slot, int64_t at) {
  if (MomentBits == 16) return load(d, {job.state[slot], Dtype::bf16}, at);
  const auto code = slot == 0 ? load_ints<int8_t>(d, job.state[slot], at)
                              : load_ints<uint8_t>(d, job.state[slot], at);
  return moment_of(code, slot,
                   filled(code, job.exponents[slot][static_cast<size_t>(at) / kBlockNumel] << 23));
}

/// A block's new values, before they are rounded.
template <class D>
struct Block {
  static constexpr auto kStep = static_cast<int64_t>(hn::MaxLanes(D()));

  std::array<hn::Vec<D>, kBlockNumel / kStep> master;
  std::array<State<hn::Vec<D>>, kBlockNumel / kStep> state;
};

/// Of `vectors` vectors from `begin`, which are one block or the start of one.
template <int MomentBits, class D, class RuleScalars>
HWY_INLINE Block<D> next_block(D d, const RuleScalars& scalars, const PreparedUpdate& job,
                               int64_t begin, int64_t vectors) {
  Block<D> block;
  HWY_UNROLL(2)
  for (int64_t i = 0; i < vectors; ++i) {
    const int64_t at = begin + i * block.kStep;
    State<hn::Vec<D>> state{hn::Zero(d), hn::Zero(d), hn::Zero(d)};
    if (MomentBits == 32) state = load_full_state(d, job, at);
    HWY_UNROLL(2)
    for (int slot = 0; slot < (MomentBits == 32 ? 0 : kMomentsOf<RuleScalars>); ++slot) {
      state[slot] = load_moment<MomentBits>(d, job, slot, at);
    }
    block.master[i] =
        next_weight(scalars, load_master(d, job, at), load_gradient(d, job, at), state);
    block.state[i] = state;
  }
  return block;
}

template <class D>
HWY_INLINE hn::Vec<Ints<D>> random_from(D /*d*/, RandomBits bits, int64_t at) {
  return static_cast<int32_t>(bits.stride) * hn::Iota(Ints<D>(), 0) +
         static_cast<int32_t>(bits.at(at));
}

/// `random` is that of the block's first vector, and then that of the next block's.
template <int MomentBits, int Moments, class D>
HWY_INLINE void store_block(D d, const Block<D>& block, const PreparedUpdate& job, int64_t begin,
                            int64_t vectors, hn::Vec<Ints<D>>& random) {
  const Ints<D> di;
  std::array<std::array<hn::Vec<Ints<D>>, kBlockNumel / Block<D>::kStep>, 2> rounded;
  std::array<hn::Vec<Ints<D>>, 2> sizes{hn::Zero(di), hn::Zero(di)};
  HWY_UNROLL(2)
  for (int64_t i = 0; i < vectors; ++i) {
    const int64_t at = begin + i * block.kStep;
    if (MomentBits == 32) store_full_state(d, block.state[i], job, at);
    HWY_UNROLL(2)
    for (int slot = 0; slot < (MomentBits == 32 ? 0 : Moments); ++slot) {
      const auto moment = block.state[i][slot];
      if (MomentBits == 16) {
        store_ints<uint16_t>(d, moment_in_16_bits(moment, slot, random), job.state[slot], at);
        continue;
      }
      rounded[slot][i] = moment_in_12_bits(moment, slot, random);
      const auto own = size_of_moment(rounded[slot][i], slot);
      sizes[slot] = i == 0 ? own : larger(sizes[slot], own);
    }
    store_master(d, block.master[i], random, job, at);
    random = random + static_cast<int32_t>(job.random.stride * block.kStep);
  }
  if (MomentBits != 8) return;
  const std::array<int32_t, 2> largest = largest_lanes(di, sizes[0], sizes[1]);
  HWY_UNROLL(2)
  for (int slot = 0; slot < Moments; ++slot) {
    const int32_t exponent = exponent_for(largest[slot], slot);
    job.exponents[slot][static_cast<size_t>(begin) / kBlockNumel] = static_cast<uint8_t>(exponent);
    HWY_UNROLL(2)
    for (int64_t i = 0; i < vectors; ++i) {
      const auto code = moment_in_8_bits(rounded[slot][i], slot, hn::Set(di, exponent << 23));
      store_ints<uint8_t>(d, code, job.state[slot], begin + i * block.kStep);
    }
  }
}

/// These loops take too long over each line for the CPU to run ahead to the next ones by itself.
template <int MomentBits>
HWY_INLINE void prefetch(const PreparedUpdate& job, int64_t at) {
  const auto fetch = [](const void* array, int64_t offset) {
    hwy::Prefetch(reinterpret_cast<const char*>(reinterpret_cast<uintptr_t>(array) + offset));
  };
  fetch(job.gradient.data, job.gradient.dtype == Dtype::fp32 ? 4 * at : 2 * at);
  fetch(job.weights.data, 2 * at);
  fetch(job.corrections, at);
  fetch(job.state[0], MomentBits / 8 * at);
  fetch(job.state[1], MomentBits / 8 * at);
}

/// Given `Bf16MasterBits`, the compiler knows the masters' format, which saves a tenth of the time.
template <int MomentBits, int Bf16MasterBits = 0, class RuleScalars>
HWY_NOINLINE void update_compact(const RuleScalars& rule, const PreparedUpdate& shared,
                                 int64_t begin, int64_t end) {
  constexpr int kMoments = kMomentsOf<RuleScalars>;
  RuleScalars scalars = rule;
  PreparedUpdate job = shared;
  if constexpr (Bf16MasterBits != 0) {
    job.master_bits = Bf16MasterBits;
    job.weights.dtype = Dtype::bf16;
    scalars.amsgrad = false;
  }
  constexpr int64_t kVectors = kBlockNumel / kLanes;
  const int64_t tail = end - (end - begin) % kBlockNumel;
  if (begin < tail) {
    auto random = random_from(Body(), job.random, begin);
    // A block is rounded while the next one's root and quotient are on their way.
    Block<Body> block = next_block<MomentBits>(Body(), scalars, job, begin, kVectors);
    for (int64_t at = begin + kBlockNumel; at < tail; at += kBlockNumel) {
      prefetch<MomentBits>(job, at + 1024);
      const Block<Body> next = next_block<MomentBits>(Body(), scalars, job, at, kVectors);
      store_block<MomentBits, kMoments>(Body(), block, job, at - kBlockNumel, kVectors, random);
      block = next;
    }
    store_block<MomentBits, kMoments>(Body(), block, job, tail - kBlockNumel, kVectors, random);
  }
  if (tail == end) return;
  const Block<Tail> rest = next_block<MomentBits>(Tail(), scalars, job, tail, end - tail);
  auto random = random_from(Tail(), job.random, tail);
  store_block<MomentBits, kMoments>(Tail(), rest, job, tail, end - tail, random);
}

template <class RuleScalars>
void update_by(const RuleScalars& scalars, const PreparedUpdate& job, int64_t begin, int64_t end) {
  if (!job.is_compact()) return update_full(scalars, job, begin, end);
  if constexpr (std::is_same_v<RuleScalars, AdamScalars<float>>) {
    const auto has = [&](int master_bits, int moment_bits) {
      return job.weights.dtype == Dtype::bf16 && job.master_bits == master_bits &&
             job.moment_bits == moment_bits;
    };
    if (has(16, 16)) return update_compact<16, 16>(scalars, job, begin, end);
    if (has(24, 8)) return update_compact<8, 24>(scalars, job, begin, end);
  }
  if constexpr (kMomentsOf<RuleScalars> != 0) {
    if (job.moment_bits == 16) return update_compact<16>(scalars, job, begin, end);
    if (job.moment_bits == 8) return update_compact<8>(scalars, job, begin, end);
  }
  update_compact<32>(scalars, job, begin, end);
}
