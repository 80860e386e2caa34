#include "integrations/exported/archive.h"

#include <ATen/ops/empty.h>
#include <caffe2/serialize/inline_container.h>

#include <array>

#include "engine/files/json_file.h"
#include "engine/files/tensors.h"
#include "tessera/error.h"
#include "zero/intercept/intercept.h"

namespace tessera::exported {
namespace {

constexpr const char* kHowToSave =
    "save the model with torch.export.save, from PyTorch 2.10 or later, or with torch.jit.save";

class FileAdapter final : public caffe2::serialize::ReadAdapterInterface {
 public:
  explicit FileAdapter(const files::InputFile& file) : file_(file) {}

  size_t size() const override { return file_.size(); }
  // It is called from C, which takes a short read for an error.
  size_t read(uint64_t position, void* into, size_t bytes, const char* /*what*/) const override {
    if (position > size() || bytes > size() - position) return 0;
    try {
      file_.read(static_cast<int64_t>(position), {static_cast<std::byte*>(into), bytes});
      return bytes;
    } catch (const FileError&) {
      return 0;
    }
  }

 private:
  const files::InputFile& file_;
};

}  // namespace

at::ScalarType dtype_numbered(int64_t number) {
  static const std::map<int64_t, at::ScalarType> kDtypes = {{1, at::kByte},
                                                            {2, at::kChar},
                                                            {3, at::kShort},
                                                            {4, at::kInt},
                                                            {5, at::kLong},
                                                            {6, at::kHalf},
                                                            {7, at::kFloat},
                                                            {8, at::kDouble},
                                                            {9, at::kComplexHalf},
                                                            {10, at::kComplexFloat},
                                                            {11, at::kComplexDouble},
                                                            {12, at::kBool},
                                                            {13, at::kBFloat16},
                                                            {28, at::kUInt16},
                                                            {29, at::kFloat8_e4m3fn},
                                                            {30, at::kFloat8_e5m2},
                                                            {31, at::kFloat8_e4m3fnuz},
                                                            {32, at::kFloat8_e5m2fnuz},
                                                            {33, at::kFloat8_e8m0fnu},
                                                            {34, at::kUInt32},
                                                            {35, at::kUInt64}};
  const auto found = kDtypes.find(number);
  if (found != kDtypes.end()) return found->second;
  throw UsageError(c10::str("it has the unknown dtype number ", number));
}

Archive::Archive(const std::filesystem::path& path) : file_(path) {
  if (!file_.starts_with("PK")) {
    files::refuse_file(
        path, "is no zip archive, as an exported model is",
        std::string(kHowToSave) + ", or run `git lfs pull` if it is a Git LFS pointer");
  }
  list_records();
  if (records_.contains("constants.pkl")) {
    kind_ = Kind::torchscript;
  } else if (records_.contains("data.pkl")) {
    files::refuse_file(path, "comes from torch.save, which stores no program", kHowToSave);
  } else if (!records_.contains("data/weights/model_weights_config.json") ||
             !records_.contains("models/model.json")) {
    files::refuse_file(path, "holds no exported program named \"model\" with its weights",
                       kHowToSave);
  } else if (text("byteorder") != "little") {
    files::refuse_file(path, "is big-endian", "export the model on a little-endian machine");
  }
}

void Archive::list_records() {
  try {
    caffe2::serialize::PyTorchStreamReader reader(std::make_shared<FileAdapter>(file_));
    for (const std::string& name : reader.getAllRecords()) {
      if (name.empty() || name.ends_with('/')) continue;
      records_[name] = {static_cast<int64_t>(reader.getRecordHeaderOffset(name)),
                        static_cast<int64_t>(reader.getRecordOffset(name)),
                        static_cast<int64_t>(reader.getRecordSize(name))};
    }
  } catch (const std::exception&) {
    files::refuse_file(path(), "is cut short, damaged, or no archive of a recent PyTorch",
                       c10::str(files::kGetAgain, ", or ", kHowToSave));
  }
}

// PyTorch compresses nothing here. So a weight is read straight from the file, a part of a record
// as cheaply as all of it, and nothing is larger than the file.
const Archive::Record& Archive::record(const std::string& name) const {
  constexpr int64_t kMethodInHeader = 8;
  const auto refuse = [&](const char* cause, std::string_view remedy) {
    files::refuse_file(path(), cause + files::excerpt(name), remedy);
  };
  const auto found = records_.find(name);
  if (found == records_.end()) refuse("lacks the record ", files::kGetAgain);
  const auto [header, offset, bytes] = found->second;
  const auto within = [&](int64_t begin, int64_t length) {
    return begin >= 0 && length >= 0 && begin <= file_.size() && length <= file_.size() - begin;
  };
  if (within(header, kMethodInHeader + 2) &&
      file_.read_text(header + kMethodInHeader, 2) != std::string(2, '\0')) {
    refuse("has been packed again, with compression of ",
           "use the file that torch.export.save wrote");
  }
  if (!within(offset, bytes)) refuse("ends before the end of ", files::kGetAgain);
  return found->second;
}

std::string Archive::text(const std::string& name) const {
  const Record& found = record(name);
  if (found.bytes > files::kMaxJsonBytes) {
    files::refuse_file(
        path(), c10::str("has more than the limit of ", files::kMaxJsonBytes, " bytes in ", name),
        "remove \"stack_trace\" from the meta of the graph's nodes before saving it");
  }
  return file_.read_text(found.offset, found.bytes);
}

Program Archive::program() const { return Program::parse(path(), text("models/model.json")); }

std::map<std::string, Payload> Archive::payloads() const {
  std::map<std::string, Payload> all;
  for (const std::string kind : {"weights", "constants"}) {
    const std::string folder = "data/" + kind + "/";
    for (auto& [name, payload] :
         parse_payloads(path(), text(c10::str(folder, "model_", kind, "_config.json")))) {
      payload.record = folder + payload.record;
      payload.is_in_state_dict = kind == "weights";
      const auto width = static_cast<int64_t>(c10::elementSize(dtype_numbered(payload.dtype)));
      if ((payload.offset + payload.extent) * width > record(payload.record).bytes) {
        files::refuse_file(path(), "lacks values of " + files::excerpt(name),
                           "export the model again, with real weights");
      }
      all.emplace(name, std::move(payload));
    }
  }
  return all;
}

at::Tensor Archive::read(const Payload& payload) const {
  const zero::PauseInterception pause;  // The caller may be inside build_deferred.
  const at::Tensor values = at::empty({payload.extent}, dtype_numbered(payload.dtype));
  file_.read(records_.at(payload.record).offset + (payload.offset * values.element_size()),
             files::bytes_of(values));
  return values.as_strided(payload.sizes, payload.strides).variable_data();
}

}  // namespace tessera::exported
