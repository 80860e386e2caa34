#pragma once

/// Marks the public surface. Everything else in the library is hidden.
#define TESSERA_API __attribute__((visibility("default")))
