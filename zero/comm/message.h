#pragma once

#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

// Control messages as bytes, between ranks of the same program. A message is a trivially copyable
// value, a string, a vector of messages, or a struct that lists its members:
//
//   static auto fields(auto& self) { return std::tie(self.names, self.sizes); }
namespace tessera::zero {

template <class T>
concept HasFields = requires(T& message) {
  T::fields(message);
};

template <class T>
concept Plain = std::is_trivially_copyable_v<T>;

template <class T>
void append(std::string& bytes, const T& value) {
  if constexpr (HasFields<T>) {
    std::apply([&](const auto&... each) { (append(bytes, each), ...); }, T::fields(value));
  } else if constexpr (Plain<T>) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(T));
  } else {
    append(bytes, value.size());
    if constexpr (Plain<typename T::value_type>) {
      bytes.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(value[0]));
    } else {
      for (const auto& each : value) append(bytes, each);
    }
  }
}

/// Throws if there are too few bytes.
template <class T>
void extract(std::string_view& bytes, T& value) {
  const auto take = [&](void* to, size_t count) {
    const std::string_view rest = bytes.substr(count);
    bytes.copy(static_cast<char*>(to), count);
    bytes = rest;
  };
  if constexpr (HasFields<T>) {
    std::apply([&](auto&... each) { (extract(bytes, each), ...); }, T::fields(value));
  } else if constexpr (Plain<T>) {
    take(&value, sizeof(T));
  } else {
    size_t size = 0;
    take(&size, sizeof(size));
    value.resize(size);
    if constexpr (Plain<typename T::value_type>) {
      take(value.data(), size * sizeof(value[0]));
    } else {
      for (auto& each : value) extract(bytes, each);
    }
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

template <class Message>
std::vector<Message> unpack_each(const std::vector<std::string>& all) {
  std::vector<Message> messages(all.size());
  for (size_t rank = 0; rank < all.size(); ++rank) unpack(all[rank], messages[rank]);
  return messages;
}

/// One member of every rank's message.
template <class Message, class Member>
std::vector<Member> of_each(const std::vector<Message>& all, Member Message::*member) {
  std::vector<Member> values;
  values.reserve(all.size());
  for (const Message& each : all) values.push_back(each.*member);
  return values;
}

/// The first rank whose message is not rank 0's, or 0 if there is none.
template <class Message>
size_t first_different(const std::vector<Message>& all) {
  for (size_t rank = 1; rank < all.size(); ++rank) {
    if (!(all[rank] == all[0])) return rank;
  }
  return 0;
}

}  // namespace tessera::zero
