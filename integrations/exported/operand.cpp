#include "integrations/exported/operand.h"

#include <ATen/ScalarOps.h>
#include <ATen/core/jit_type.h>

#include <algorithm>
#include <array>

#include "integrations/exported/archive.h"
#include "tessera/error.h"

namespace tessera::exported {
namespace {

using Kind = Argument::Kind;

/// The file counts these from 1.
template <class Enum, size_t kCount>
c10::IValue numbered(const std::array<Enum, kCount>& all, const Number& number) {
  const int64_t index = std::get<int64_t>(number) - 1;
  if (index >= 0 && index < std::ssize(all)) return all.at(index);
  throw UsageError("it has an unknown layout or memory format");
}

c10::IValue literal_of(const Argument& argument) {
  constexpr std::array kLayouts = {at::kSparse,    at::kSparseCsr, at::kSparseCsc, at::kSparseBsr,
                                   at::kSparseBsc, at::kMkldnn,    at::kStrided};
  constexpr std::array kFormats = {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast,
                                   at::MemoryFormat::ChannelsLast3d, at::MemoryFormat::Preserve};
  switch (argument.kind) {
    case Kind::none:
      return {};
    case Kind::number:
      return to_ivalue(argument.number);
    case Kind::complex:
      return c10::complex<double>(std::get<double>(argument.items[0].number),
                                  std::get<double>(argument.items[1].number));
    case Kind::text:
      return argument.text;
    case Kind::dtype:
      return dtype_numbered(std::get<int64_t>(argument.number));
    case Kind::layout:
      return numbered(kLayouts, argument.number);
    case Kind::memory_format:
      return numbered(kFormats, argument.number);
    default:
      throw UsageError("it gives a graph to an operator that takes none");
  }
}

c10::IValue converted(c10::IValue value, const c10::Type& type) {
  if (type.kind() == c10::TypeKind::TensorType) {
    if (value.isNone()) return at::Tensor();
    if (value.isScalar()) return at::native::wrapped_scalar_tensor(value.toScalar());
  } else if (type.kind() == c10::TypeKind::FloatType && value.isScalar()) {
    return value.toScalar().toDouble();
  } else if (type.kind() == c10::TypeKind::IntType && value.isBool()) {
    return value.toScalar().toLong();
  } else if (type.kind() == c10::TypeKind::BoolType && value.isInt()) {
    return value.toInt() != 0;
  }
  return value;
}

}  // namespace

Operand::Operand(const Argument& argument, c10::TypePtr type)
    : type_(std::move(type)), kind_(argument.kind), value_(argument.value) {
  if (const auto optional = type_->cast<c10::OptionalType>()) {
    type_ = optional->getElementType();
    if (kind_ == Kind::none) {
      literal_.emplace();
      return;
    }
  }
  const auto list = type_->cast<c10::ListType>();
  // A device may be given by its name, and a list of one size by that size.
  if (type_->kind() == c10::TypeKind::DeviceObjType) kind_ = Kind::device;
  if (list && (kind_ == Kind::number || kind_ == Kind::value)) {
    items_.emplace_back(argument, list->getElementType());
    kind_ = Kind::list;
  } else if (kind_ == Kind::list) {
    if (!list) type_ = c10::ListType::create(c10::AnyType::get());
    for (const Argument& each : argument.items) items_.emplace_back(each, type_->containedType(0));
  } else if (kind_ != Kind::value && kind_ != Kind::device) {
    literal_ = converted(literal_of(argument), *type_);
  }
  const auto is_literal = [](const Operand& each) { return each.literal_.has_value(); };
  if (kind_ == Kind::list && std::ranges::all_of(items_, is_literal)) literal_ = list_of({});
}

c10::IValue Operand::get(const Frame& frame) const {
  if (literal_) return *literal_;
  if (kind_ == Kind::value) return converted(frame.values[value_], *type_);
  return kind_ == Kind::device ? frame.conditions->device : list_of(frame);
}

c10::IValue Operand::list_of(const Frame& frame) const {
  c10::impl::GenericList list(type_->containedType(0));
  list.reserve(items_.size());
  for (const Operand& each : items_) list.push_back(each.get(frame));
  return list;
}

c10::IValue to_ivalue(const Number& number) {
  return std::visit([](auto value) { return c10::IValue(value); }, number);
}

Number to_number(const c10::IValue& value) {
  if (value.isBool()) return value.toBool();
  if (value.isDouble()) return value.toDouble();
  return value.toInt();
}

at::Tensor as_output(const c10::IValue& value) {
  if (value.isNone()) return {};
  if (value.isTensor()) return value.toTensor();
  if (value.isScalar()) return c10::scalar_to_tensor(value.toScalar());
  throw UsageError("the exported model returns a " + value.tagKind() +
                   "; have it return tensors and numbers alone");
}

}  // namespace tessera::exported
