#pragma once

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

// Plain values, strings and vectors of them as bytes, between ranks of the same program.
namespace tessera::zero {

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

template <Plain T>
void append(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
}

template <class Sequence>
requires(!Plain<Sequence>) void append(std::string& bytes, const Sequence& values) {
  append(bytes, values.size());
  if constexpr (Plain<typename Sequence::value_type>) {
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(values[0]));
  } else {
    for (const auto& value : values) append(bytes, value);
  }
}

template <Plain T>
void extract(std::string_view& bytes, T& value) {
  const std::string_view rest = bytes.substr(sizeof(T));  // Throws if there are too few.
  std::memcpy(&value, bytes.data(), sizeof(T));
  bytes = rest;
}

template <class Sequence>
requires(!Plain<Sequence>) void extract(std::string_view& bytes, Sequence& values) {
  size_t size = 0;
  extract(bytes, size);
  values.resize(size);
  if constexpr (Plain<typename Sequence::value_type>) {
    const std::string_view rest = bytes.substr(size * sizeof(values[0]));
    bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size() - rest.size());
    bytes = rest;
  } else {
    for (auto& value : values) extract(bytes, value);
  }
}

template <class... Values>
std::string pack(const Values&... values) {
  std::string bytes;
  (append(bytes, values), ...);
  return bytes;
}

template <class... Values>
void unpack(std::string_view bytes, Values&... values) {
  (extract(bytes, values), ...);
}

}  // namespace tessera::zero
