#pragma once

#include <stdexcept>

#include "tessera/export.h"

namespace tessera {

/// Base of every exception that tessera raises. The message names the cause and the remedy.
class TESSERA_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A config that cannot be read or honoured. The message has one line per problem.
class TESSERA_API ConfigError : public Error {
 public:
  using Error::Error;
};

/// An argument, a model or an order of calls that tessera refuses.
class TESSERA_API UsageError : public Error {
 public:
  using Error::Error;
};

/// A file that is missing, damaged or cannot be written.
class TESSERA_API FileError : public Error {
 public:
  using Error::Error;
};

/// Another rank died, stalled, threw, or disagrees with this one.
class TESSERA_API PeerError : public Error {
 public:
  using Error::Error;
};

/// Gradients stay non-finite, and a lower loss scale cannot help.
class TESSERA_API DivergenceError : public Error {
 public:
  using Error::Error;
};

}  // namespace tessera
