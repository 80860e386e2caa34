#pragma once

#include <string>
#include <vector>

#include "engine/checkpoint/folder.h"

// Which of a folder's checkpoints a run may call its own. See Note [Whose checkpoint].
namespace tessera::checkpoints {

/// The lineage of a run that resumes from `loaded`, in `folder`. Unless the saved run went on to a
/// later `latest`, it covers what that run saved on the side afterwards too, such as a "best".
Lineage inheritance_of(const Manifest& loaded, const fs::path& folder);

/// Whether the saved run has gone on to a later `latest`, so that a resume is a run beside it.
bool is_branch_point(const Manifest& loaded, const fs::path& folder);

struct Destination {
  fs::path root;
  std::string tag;
  bool chosen_by_user = false;  ///< The tag.
  bool latest = true;
  int keep_last = 0;
  Lineage run;
};

struct Claim {
  std::string tag;
  std::vector<std::string> warnings = {};
  /// The checkpoint's file whose permissions the new ones take after, or empty.
  fs::path predecessor = {};
};

/// A tag under which the run replaces nothing of another's. If the user's is none such, it throws
/// `FileError` or renames what is there; the default one gets a number.
Claim claim_tag(const Destination& to);

}  // namespace tessera::checkpoints
