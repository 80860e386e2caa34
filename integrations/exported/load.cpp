#include "integrations/exported/pt2.h"
#include "integrations/exported/torchscript.h"
#include "tessera/error.h"
#include "tessera/exported_model.h"

namespace tessera {
namespace exported {
namespace {

std::unique_ptr<Forward> load_file(const std::filesystem::path& file,
                                   const ExportedOptions& options,
                                   std::shared_ptr<PythonModel>& model) {
  const auto refuse = [&](const char* cause) {
    return FileError("'" + file.string() + "' cannot be loaded: " + cause);
  };
  try {
    const auto archive = std::make_shared<const Archive>(file);
    return archive->kind() == Archive::Kind::pt2 ? load_pt2(archive, options, model)
                                                 : load_torchscript(file, options, model);
  } catch (const FileError&) {
    throw;
  } catch (const c10::Error& error) {
    throw refuse(error.what_without_backtrace());
  } catch (const std::exception& error) {
    throw refuse(error.what());
  }
}

}  // namespace
}  // namespace exported

std::shared_ptr<ExportedModel> load_exported(const std::filesystem::path& file,
                                             const ExportedOptions& options) {
  std::shared_ptr<exported::PythonModel> model;
  std::unique_ptr<exported::Forward> main = exported::load_file(file, options, model);
  std::unique_ptr<exported::Forward> evaluation;
  if (!options.evaluation.empty()) {
    evaluation = exported::load_file(options.evaluation, options, model);
  }
  model->set_programs(std::move(main), std::move(evaluation));
  return model;
}

}  // namespace tessera
