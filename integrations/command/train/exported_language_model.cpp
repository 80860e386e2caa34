#include "integrations/command/train/exported_language_model.h"

#include "integrations/exported/archive.h"
#include "tessera/error.h"

namespace tessera::training {
namespace {

std::vector<std::string> blocks_of(const exported::Program& program) {
  std::vector<std::string> blocks;
  for (const auto& [path, class_name] : program.modules) {
    const bool is_numbered =
        path.find_first_not_of("0123456789", path.rfind('.') + 1) == std::string::npos;
    if (path.empty() || class_name.empty() || !is_numbered) continue;
    if (blocks.empty() || !path.starts_with(blocks.back() + ".")) blocks.push_back(path);
  }
  return blocks;
}

exported::Program language_program(const std::filesystem::path& file) {
  const auto refuse = [&](const char* cause) {
    files::refuse_file(file, cause,
                       "make one with tools/export_model.py (installed as tessera-export-model), "
                       "or train it from a program of your own, with tessera::load_exported");
  };
  const exported::Archive archive(file);
  if (archive.kind() != exported::Archive::Kind::pt2) refuse("is TorchScript, and no .pt2 file");
  exported::Program program = archive.program();
  const std::vector<exported::InputRules::Input>& inputs = program.input_rules.inputs;
  const std::vector<int64_t>& logits = program.first_output_sizes;
  if (inputs.size() != 1 || inputs[0].sizes.size() != 2 || logits.size() != 3 || logits[2] < 1 ||
      exported::dtype_numbered(inputs[0].dtype) != at::kLong) {
    refuse("is no model that maps int64 tokens [batch, time] to logits [batch, time, vocab]");
  }
  return program;
}

}  // namespace

ExportSummary summarize_export(const std::filesystem::path& file) try {
  const exported::Program program = language_program(file);
  return {program.first_output_sizes.back(), blocks_of(program), program.input_rules};
} catch (const FileError& error) {
  throw UsageError(error.what());
}

}  // namespace tessera::training
