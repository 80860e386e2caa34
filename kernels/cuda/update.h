#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <variant>

#include "kernels/cuda/packs.h"
#include "kernels/prepared.h"

// What one thread does to one pack of an update.
namespace tessera::kernels::cuda {

TESSERA_DEVICE float root(float value) { return sqrtf(value); }
TESSERA_DEVICE float sign_of(float value) { return value > 0 ? 1.0F : value < 0 ? -1.0F : 0.0F; }

template <class T>
TESSERA_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}
template <int Bits>
TESSERA_DEVICE uint32_t left(uint32_t value) {
  return value << Bits;
}
template <int Bits>
TESSERA_DEVICE uint32_t right(uint32_t value) {
  return value >> Bits;
}
template <class To, class From>
TESSERA_DEVICE To with_same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

TESSERA_DEVICE bool below(uint32_t value, int limit) { return static_cast<int>(value) < limit; }
TESSERA_DEVICE uint32_t choose(bool condition, uint32_t a, uint32_t b) { return condition ? a : b; }
TESSERA_DEVICE uint32_t at_least(uint32_t value, int least) {
  return choose(below(value, least), least, value);
}
TESSERA_DEVICE uint32_t at_most(uint32_t value, int most) {
  return choose(below(value, most), value, most);
}
TESSERA_DEVICE bool has_any(uint32_t value, int bits) { return (value & bits) != 0; }
TESSERA_DEVICE uint32_t share_of(int whole, uint32_t fraction) {
  return whole * (fraction & 0xffff) >> 16;
}
TESSERA_DEVICE uint32_t filled(uint32_t /*like*/, int value) { return value; }
TESSERA_DEVICE uint32_t bits_of(float value) { return with_same_bits<uint32_t>(value); }
TESSERA_DEVICE float float_of(uint32_t bits) { return with_same_bits<float>(bits); }
TESSERA_DEVICE uint32_t truncated(float value) { return static_cast<uint32_t>(value); }
TESSERA_DEVICE float converted(uint32_t value) { return static_cast<float>(value); }

#ifdef __CUDACC__
#pragma nv_diag_suppress 68  // The formats' masks are ints, and meet unsigned bits here.
#endif
#define TESSERA_FORMULA TESSERA_DEVICE
#include "kernels/formats.h"
#include "kernels/formulas.h"
#undef TESSERA_FORMULA

/// std::visit, which device code cannot call.
template <size_t Index = 0, class Work>
TESSERA_DEVICE void visit_rule(const Scalars& scalars, const Work& work) {
  if (const auto* held = std::get_if<Index>(&scalars)) return work(*held);
  if constexpr (Index + 1 < std::variant_size_v<Scalars>) visit_rule<Index + 1>(scalars, work);
}

/// Those of lane(i), for each i.
template <class T, class Lane>
TESSERA_DEVICE Lanes<T> lanes_of(const Lane& lane) {
  Lanes<T> values;
  TESSERA_UNROLL
  for (int i = 0; i < kPackNumel; ++i) values.lane[i] = static_cast<T>(lane(i));
  return values;
}

TESSERA_DEVICE Floats load_full_master(const PreparedUpdate& job, Pack pack) {
  const Floats master = load_lanes(job.master, pack);
  if (!job.adopt_edits) return master;
  const Floats stored = load({job.weights.data, job.weights.dtype}, pack);
  const Floats rounded = round_to(master, job.weights.dtype);
  return lanes_of<float>([&](int i) {
    return bits_of(stored.lane[i]) == bits_of(rounded.lane[i]) ? master.lane[i] : stored.lane[i];
  });
}

TESSERA_DEVICE void store_full_master(const Floats& master, const PreparedUpdate& job, Pack pack) {
  store_lanes(master, job.master, pack);
  if (job.weights.data != nullptr) store(master, job.weights, pack);
}

TESSERA_DEVICE void apply_rule(const PreparedUpdate& job, const Floats& gradient, Floats& master,
                               State<Floats>& slots) {
  visit_rule(job.scalars, [&](const auto& scalars) {
    TESSERA_UNROLL
    for (int i = 0; i < kPackNumel; ++i) {
      State<float> state{slots[0].lane[i], slots[1].lane[i], slots[2].lane[i]};
      const float scaled = job.gradient_scale * (job.gradient_weight * gradient.lane[i]);
      master.lane[i] = next_weight(scalars, master.lane[i], scaled, state);
      TESSERA_UNROLL
      for (int slot = 0; slot < kStateSlots; ++slot) slots[slot].lane[i] = state[slot];
    }
  });
}

TESSERA_DEVICE void update_pack(const PreparedUpdate& job, Pack pack) {
  State<Floats> slots{};
  TESSERA_UNROLL
  for (int slot = 0; slot < kStateSlots; ++slot) {
    if (job.state[slot] != nullptr) slots[slot] = load({job.state[slot]}, pack);
  }
  const Floats gradient = load(job.gradient, pack);
  Floats master = load_full_master(job, pack);
  apply_rule(job, gradient, master, slots);
  store_full_master(master, job, pack);
  TESSERA_UNROLL
  for (int slot = 0; slot < kStateSlots; ++slot) {
    if (job.state[slot] != nullptr) store(slots[slot], {job.state[slot]}, pack);
  }
}

// Compact state.

using Words = Lanes<uint32_t>;

TESSERA_DEVICE Floats load_master(const PreparedUpdate& job, Pack pack) {
  if (job.master_bits == 32) return load_full_master(job, pack);
  const auto weights = load_lanes(static_cast<const uint16_t*>(job.weights.data), pack);
  if (job.master_bits == 16) return widen(weights, job.weights.dtype);
  const Lanes<int8_t> corrections = load_lanes(job.corrections, pack);
  return lanes_of<float>([&](int i) {
    return master_of<uint32_t>(weights.lane[i], corrections.lane[i], job.weights.dtype);
  });
}

TESSERA_DEVICE void store_master(const Floats& master, const Words& random,
                                 const PreparedUpdate& job, Pack pack) {
  if (job.master_bits == 32) return store_full_master(master, job, pack);
  auto* weights = static_cast<uint16_t*>(job.weights.data);
  if (job.master_bits == 16) {
    const auto weight = [&](int i) {
      return master_in_16_bits(master.lane[i], job.weights.dtype, random.lane[i]);
    };
    return store_lanes(lanes_of<uint16_t>(weight), weights, pack);
  }
  const auto both = [&](int i) {
    return master_in_24_bits(master.lane[i], job.weights.dtype, random.lane[i]);
  };
  store_lanes(lanes_of<uint16_t>([&](int i) { return both(i)[0]; }), weights, pack);
  store_lanes(lanes_of<int8_t>([&](int i) { return both(i)[1]; }), job.corrections, pack);
}

TESSERA_DEVICE Floats load_slot(const PreparedUpdate& job, int slot, Pack pack) {
  if (job.moment_bits == 32 || slot == 2) return load({job.state[slot]}, pack);
  if (job.moment_bits == 16) return load({job.state[slot], Dtype::bf16}, pack);
  const auto codes = load_lanes(static_cast<const uint8_t*>(job.state[slot]), pack);
  const uint32_t floor = left<23>(job.exponents[slot][pack.at / kBlockNumel]);
  return lanes_of<float>([&](int i) {
    return moment_of<uint32_t>(slot == 0 ? static_cast<int8_t>(codes.lane[i]) : codes.lane[i], slot,
                               floor);
  });
}

/// A pack's 8-bit moments, while they wait for the rest of their block.
struct HeldMoments {
  std::array<Words, 2> rounded = {};
  std::array<uint32_t, 2> largest = {};
};

/// Stores all but 8-bit moments.
TESSERA_DEVICE HeldMoments update_compact_pack(const PreparedUpdate& job, Pack pack) {
  HeldMoments held;
  if (pack.count == 0) return held;
  State<Floats> slots{};
  TESSERA_UNROLL
  for (int slot = 0; slot < kStateSlots; ++slot) {
    if (job.state[slot] != nullptr) slots[slot] = load_slot(job, slot, pack);
  }
  const Floats gradient = load(job.gradient, pack);
  Floats master = load_master(job, pack);
  apply_rule(job, gradient, master, slots);

  const Words random = lanes_of<uint32_t>([&](int i) { return job.random.at(pack.at + i); });
  store_master(master, random, job, pack);
  TESSERA_UNROLL
  for (int slot = 0; slot < kStateSlots; ++slot) {
    if (job.state[slot] == nullptr) continue;
    const Floats& values = slots[slot];
    if (job.moment_bits == 32 || slot == 2) {
      store(values, {job.state[slot]}, pack);
    } else if (job.moment_bits == 16) {
      const auto bits = [&](int i) {
        return moment_in_16_bits(values.lane[i], slot, random.lane[i]);
      };
      store_lanes(lanes_of<uint16_t>(bits), static_cast<uint16_t*>(job.state[slot]), pack);
    } else {
      TESSERA_UNROLL
      for (int i = 0; i < kPackNumel; ++i) {
        const uint32_t rounded = moment_in_12_bits(values.lane[i], slot, random.lane[i]);
        held.rounded[slot].lane[i] = rounded;
        if (i < pack.count)
          held.largest[slot] = larger(held.largest[slot], size_of_moment(rounded, slot));
      }
    }
  }
  return held;
}

/// Once `held.largest` is that of the whole block.
TESSERA_DEVICE void store_held(const HeldMoments& held, const PreparedUpdate& job, Pack pack) {
  TESSERA_UNROLL
  for (int slot = 0; slot < 2; ++slot) {
    if (job.state[slot] == nullptr || pack.count == 0) continue;
    const uint32_t exponent = exponent_for(held.largest[slot], slot);
    const auto code = [&](int i) {
      return moment_in_8_bits(held.rounded[slot].lane[i], slot, left<23>(exponent));
    };
    store_lanes(lanes_of<uint8_t>(code), static_cast<uint8_t*>(job.state[slot]), pack);
    if (pack.at % kBlockNumel == 0) {
      job.exponents[slot][pack.at / kBlockNumel] = static_cast<uint8_t>(exponent);
    }
  }
}

}  // namespace tessera::kernels::cuda
