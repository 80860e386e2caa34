#include <algorithm>
#include <optional>

#include "engine/files/safetensors.h"
#include "tests/files/raw_file.h"
#include "tests/fuzz/support.h"
#include "tests/fuzz/targets.h"

namespace tessera::fuzz {
namespace {

std::string data_of(const files::SafetensorsReader& reader) {
  std::string all;
  for (const files::TensorInfo& tensor : reader.tensors()) {
    int64_t bits = files::dtype_bits(tensor.dtype).value();
    for (const int64_t size : tensor.shape) bits *= size;
    promise(bits == 8 * tensor.bytes, "a tensor has the bytes of its dtype and shape");
    promise(reader.find(tensor.name) == &tensor, "a name finds its tensor");
    std::string data(tensor.bytes, '\0');
    reader.read(tensor, 0, test::bytes_of(data));
    all += data;
  }
  return all;
}

void copy_and_compare(const files::SafetensorsReader& reader, std::string data) {
  const std::filesystem::path path = reader.path().parent_path() / "copy.safetensors";
  files::SafetensorsWriter writer(path, reader.tensors(), reader.metadata());
  writer.append(test::bytes_of(data));
  writer.finish();
  const files::SafetensorsReader copy(path);
  const auto alike = [](const files::TensorInfo& a, const files::TensorInfo& b) {
    return a.name == b.name && a.dtype == b.dtype && a.shape == b.shape;
  };
  promise(std::ranges::equal(reader.tensors(), copy.tensors(), alike) &&
              copy.metadata() == reader.metadata() && data_of(copy) == data,
          "the writer's copy reads the same");
}

}  // namespace

bool safetensors_target(std::string_view input) {
  const std::vector<std::string_view> parts = split(input);
  const std::string bytes =
      parts.size() > 1 ? test::raw_safetensors(parts[0], parts[1]) : std::string(input);
  const std::filesystem::path path = put("model.safetensors", bytes);
  std::optional<files::SafetensorsReader> reader;
  if (!passes<FileError>([&] { reader.emplace(path); })) return false;
  uint64_t length = 0;
  bytes.copy(reinterpret_cast<char*>(&length), sizeof length);
  const std::string data = data_of(*reader);
  promise(data == bytes.substr(sizeof length + length), "the tensors cover the data exactly");
  copy_and_compare(*reader, data);
  return true;
}

}  // namespace tessera::fuzz
