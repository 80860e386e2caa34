// Every rule's formula, stated once for any value type V: a SIMD vector, a CUDA float, a tensor.
//
// A function is compiled for the instruction set in force where it is defined. So this file has no
// guard and no namespace: a backend includes it inside its own, after kernels/prepared.h and
//   TESSERA_FORMULA        the attributes of a function;
//   V + - * / V, Real * V and V + Real;
//   root(V), larger(V, V) and sign_of(V), with sign_of(0) = 0.
//
// next_weight returns the new weight and replaces those slots of `state` that the rule keeps.

template <class V>
using State = std::array<V, kernels::kStateSlots>;

template <class Real, class V>
TESSERA_FORMULA V blend(const kernels::Blend<Real>& shares, const V& old_value,
                        const V& new_value) {
  return shares.keep * old_value + shares.take * new_value;
}

template <class Real, class V>
TESSERA_FORMULA V blend_square(const kernels::Blend<Real>& shares, const V& old_square,
                               const V& value) {
  return shares.keep * old_square + shares.take * value * value;
}

// What each rule subtracts from the weight.

template <class Real, class V>
TESSERA_FORMULA V descent(const kernels::AdamScalars<Real>& s, const V& gradient, State<V>& state) {
  auto& [mean, square, max_square] = state;
  mean = blend(s.mean, mean, gradient);
  square = blend_square(s.square, square, gradient);
  if (s.amsgrad) max_square = larger(max_square, square);
  const V spread = root(s.amsgrad ? V(max_square) : V(square));
  return s.rate * mean / (s.root_scale * spread + s.eps);
}

template <class Real, class V>
TESSERA_FORMULA V descent(const kernels::SgdScalars<Real>& s, const V& gradient, State<V>& state) {
  if (!s.has_momentum) return s.rate * gradient;
  V& buffer = state[0];
  buffer = s.first_step ? V(gradient) : blend(s.buffer, buffer, gradient);
  return s.nesterov ? s.rate * (gradient + s.buffer.keep * buffer) : s.rate * buffer;
}

template <class Real, class V>
TESSERA_FORMULA V descent(const kernels::LionScalars<Real>& s, const V& gradient, State<V>& state) {
  V& mean = state[0];
  const V direction = sign_of(blend(s.direction, mean, gradient));
  mean = blend(s.mean, mean, gradient);
  return s.rate * direction;
}

template <class Real, class V>
TESSERA_FORMULA V descent(const kernels::AdagradScalars<Real>& s, const V& gradient,
                          State<V>& state) {
  V& sum = state[0];
  sum = sum + s.initial_sum + gradient * gradient;
  return s.rate * gradient / (root(sum) + s.eps);
}

template <class Real, class V>
TESSERA_FORMULA V descent(const kernels::RmsPropScalars<Real>& s, const V& gradient,
                          State<V>& state) {
  auto& [square, buffer, mean] = state;
  square = blend_square(s.average, square, gradient);
  if (s.centered) mean = blend(s.average, mean, gradient);
  const V spread = root(s.centered ? square - mean * mean : V(square)) + s.eps;
  if (!s.has_momentum) return s.rate * gradient / spread;
  buffer = s.momentum * buffer + gradient / spread;
  return s.rate * buffer;
}

template <class RuleScalars, class V>
TESSERA_FORMULA V next_weight(const RuleScalars& s, const V& weight, V gradient, State<V>& state) {
  if (s.decay.coupled != 0) gradient = gradient + s.decay.coupled * weight;
  return s.decay.keep * weight - descent(s, gradient, state);
}
