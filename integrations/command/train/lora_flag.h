#pragma once

#include <string>

#include "tessera/language_model.h"

namespace tessera::training {

/// From "rank=16,alpha=32,targets=q_proj+v_proj,dropout=0.05", where each part is optional. Alpha
/// is by default twice the rank. Throws `UsageError`.
LoraOptions parse_lora(const std::string& text);

}  // namespace tessera::training
