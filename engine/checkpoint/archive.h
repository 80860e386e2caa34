#pragma once

#include <torch/serialize/archive.h>

#include <functional>

#include "engine/checkpoint/format.h"

// LibTorch's archives as JSON and named tensors. Their own file format holds TorchScript, which
// loading would run.
namespace tessera::checkpoints {

/// Stores a tensor and returns what stands for it, and the reverse.
using PutTensor = std::function<Json(const at::Tensor&)>;
using GetTensor = std::function<at::Tensor(const Json&)>;

/// An object with one key for each of the archive's. Throws `UsageError` for a value that is not
/// made of tensors, numbers, strings, lists, tuples and archives.
Json to_tree(const torch::serialize::OutputArchive& archive, const PutTensor& put);
void from_tree(const Json& tree, const GetTensor& get, torch::serialize::InputArchive& archive);

/// Calls `visit` with what stands for each tensor.
void for_each_tensor(Json& tree, const std::function<void(Json&)>& visit);

}  // namespace tessera::checkpoints
