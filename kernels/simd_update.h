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

/// Each exponent at its place in an fp32. A broadcast from memory takes none of the vector units,
/// which are what limits the loop for 8-bit moments.
inline constexpr auto kFloors = [] {
  std::array<int32_t, 256> floors{};
  for (size_t exponent = 0; exponent < floors.size(); ++exponent)
    floors[exponent] = static_cast<int32_t>(exponent) << 23;
  return floors;
}();

template <int MomentBits, class D>
HWY_INLINE hn::Vec<D> load_moment(D d, const PreparedUpdate& job, int slot, int64_t at) {
  if (MomentBits == 16) return load(d, {job.state[slot], Dtype::bf16}, at);
  const auto code = slot == 0 ? load_ints<int8_t>(d, job.state[slot], at)
                              : load_ints<uint8_t>(d, job.state[slot], at);
  return moment_of(
      code, slot,
      filled(code, kFloors[job.exponents[slot][static_cast<size_t>(at) / kBlockNumel]]));
}

template <class D>
HWY_INLINE hn::Vec<Ints<D>> random_from(D /*d*/, RandomBits bits, int64_t at) {
  return static_cast<int32_t>(bits.stride) * hn::Iota(Ints<D>(), 0) +
         static_cast<int32_t>(bits.at(at));
}

HWY_INLINE hn::Vec<Ints<Body>> next_random(hn::Vec<Ints<Body>> random, RandomBits bits) {
  return random + static_cast<int32_t>(bits.stride * kLanes);
}

/// As many blocks as a vector has lanes, whose 8-bit moments wait for their exponents. Its
/// masters wait too, since their rounding would queue up behind the root and the quotient.
struct Tile {
  static constexpr int64_t kNumel = kLanes * kBlockNumel;

  int64_t begin;
  int64_t end;
  HWY_ALIGN std::array<std::array<int32_t, kNumel>, 2> twelve_bits;
  HWY_ALIGN std::array<float, kNumel> masters;
};

template <int MomentBits, class D, class RuleScalars>
HWY_INLINE void update_compact_at(D d, const RuleScalars& scalars, const PreparedUpdate& job,
                                  int64_t at, hn::Vec<Ints<D>> random, Tile& tile) {
  constexpr int kCompact = MomentBits == 32 ? 0 : kMomentsOf<RuleScalars>;
  State<hn::Vec<D>> state{hn::Zero(d), hn::Zero(d), hn::Zero(d)};
  if (MomentBits == 32) state = load_full_state(d, job, at);
  HWY_UNROLL(2)
  for (int slot = 0; slot < kCompact; ++slot)
    state[slot] = load_moment<MomentBits>(d, job, slot, at);
  const auto master =
      next_weight(scalars, load_master(d, job, at), load_gradient(d, job, at), state);
  if (MomentBits == 32) store_full_state(d, state, job, at);
  HWY_UNROLL(2)
  for (int slot = 0; slot < kCompact; ++slot) {
    if (MomentBits == 16) {
      store_ints<uint16_t>(d, moment_in_16_bits(state[slot], slot, random), job.state[slot], at);
    } else {
      hn::StoreU(moment_in_12_bits(state[slot], slot, random), Ints<D>(),
                 &tile.twelve_bits[slot][at - tile.begin]);
    }
  }
  if (MomentBits == 8) return hn::StoreU(master, d, &tile.masters[at - tile.begin]);
  store_master(d, master, random, job, at);
}

HWY_INLINE void store_masters(const Tile& tile, const PreparedUpdate& job) {
  const auto store_at = [&](auto d, int64_t at, auto random) HWY_ATTR {
    store_master(d, hn::LoadU(d, &tile.masters[at - tile.begin]), random, job, at);
  };
  int64_t at = tile.begin;
  auto random = random_from(Body(), job.random, at);
  HWY_UNROLL(4)
  for (; at + kLanes <= tile.end; at += kLanes) {
    store_at(Body(), at, random);
    random = next_random(random, job.random);
  }
  for (; at < tile.end; ++at) store_at(Tail(), at, random_from(Tail(), job.random, at));
}

/// In each lane, the largest size among the next `Span` moments.
template <int64_t Span>
HWY_INLINE hn::Vec<Ints<Body>> largest_sizes(const int32_t* twelve_bits, int slot) {
  const Ints<Body> d;
  if constexpr (Span == 1) {
    return size_of_moment(hn::LoadU(d, twelve_bits), slot);
  } else {
    const auto low = largest_sizes<Span / 2>(twelve_bits, slot);
    const auto high = largest_sizes<Span / 2>(twelve_bits + kLanes * Span / 2, slot);
#if HWY_TARGET == HWY_SCALAR
    return larger(low, high);
#else
    return larger(hn::ConcatEven(d, high, low), hn::ConcatOdd(d, high, low));
#endif
  }
}

template <int Slot>
HWY_INLINE void store_in_8_bits(Tile& tile, const PreparedUpdate& job) {
  auto& twelve_bits = tile.twelve_bits[Slot];
  const int64_t numel = tile.end - tile.begin;
  if (numel < Tile::kNumel) std::fill(twelve_bits.begin() + numel, twelve_bits.end(), 0);
  std::array<uint8_t, kLanes> exponents;
  store_ints<uint8_t>(Body(),
                      exponent_for(largest_sizes<kBlockNumel>(twelve_bits.data(), Slot), Slot),
                      exponents.data(), 0);
  const auto store_at = [&](auto d, int64_t at) HWY_ATTR {
    const Ints<decltype(d)> di;
    const auto floor = hn::Set(di, kFloors[exponents[static_cast<size_t>(at) / kBlockNumel]]);
    store_ints<uint8_t>(d, moment_in_8_bits(hn::LoadU(di, &twelve_bits[at]), Slot, floor),
                        job.state[Slot], tile.begin + at);
  };
  uint8_t* const stored = job.exponents[Slot] + tile.begin / kBlockNumel;
  if (numel == Tile::kNumel) {
    std::ranges::copy(exponents, stored);
    HWY_UNROLL(16)
    for (int64_t at = 0; at < Tile::kNumel; at += kLanes) store_at(Body(), at);
  } else {
    std::copy_n(exponents.begin(), blocks_of(numel), stored);
    int64_t at = 0;
    for (; at + kLanes <= numel; at += kLanes) store_at(Body(), at);
    for (; at < numel; ++at) store_at(Tail(), at);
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
HWY_NOINLINE HWY_FLATTEN void update_compact(const RuleScalars& rule, const PreparedUpdate& shared,
                                             int64_t begin, int64_t end) {
  RuleScalars scalars = rule;
  PreparedUpdate job = shared;
  if constexpr (Bf16MasterBits != 0) {
    job.master_bits = Bf16MasterBits;
    job.weights.dtype = Dtype::bf16;
    scalars.amsgrad = false;
    scalars.decay.coupled = 0;
  }
  auto random = random_from(Body(), job.random, begin);
  Tile tile;
  for (int64_t at = begin; at < end;) {
    tile.begin = at;
    tile.end = MomentBits == 8 ? std::min(at + Tile::kNumel, end) : end;
    for (; at + kLanes <= tile.end; at += kLanes) {
      prefetch<MomentBits>(job, at + 1024);
      update_compact_at<MomentBits>(Body(), scalars, job, at, random, tile);
      random = next_random(random, job.random);
    }
    for (; at < tile.end; ++at) {
      update_compact_at<MomentBits>(Tail(), scalars, job, at, random_from(Tail(), job.random, at),
                                    tile);
    }
    if constexpr (MomentBits == 8) {
      store_masters(tile, job);
      store_in_8_bits<0>(tile, job);
      if (kMomentsOf<RuleScalars> == 2) store_in_8_bits<1>(tile, job);
    }
  }
}

template <class RuleScalars>
void update_by(const RuleScalars& scalars, const PreparedUpdate& job, int64_t begin, int64_t end) {
  if (!job.is_compact()) return update_full(scalars, job, begin, end);
  if constexpr (std::is_same_v<RuleScalars, AdamScalars<float>>) {
    const auto has = [&](int master_bits, int moment_bits) {
      return job.weights.dtype == Dtype::bf16 && job.master_bits == master_bits &&
             job.moment_bits == moment_bits && scalars.decay.coupled == 0;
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
