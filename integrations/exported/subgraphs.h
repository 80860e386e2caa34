#pragma once

#include <memory>
#include <vector>

#include "integrations/exported/block.h"
#include "tessera/recompute.h"

// The calls of the nodes that run a subgraph.
namespace tessera::exported {

using SharedBlock = std::shared_ptr<const Block>;

/// `torch.cond`. It takes the condition, and a list of the inputs.
Instruction::Call branch_between(SharedBlock if_true, SharedBlock if_false);

/// `torch.no_grad` and its like. It takes whether gradients are on, and then the inputs.
Instruction::Call under_grad_mode(SharedBlock block);

/// `torch.autocast`. It takes the type of device, the dtype, whether it is on, whether it caches,
/// and then the inputs. `exported_on` stands for the model's device.
Instruction::Call under_autocast(SharedBlock block, std::string exported_on);

/// `tessera::checkpoint`. It takes the inputs, of which those that are `state` outlive backward.
Instruction::Call recomputed(SharedBlock block, std::vector<bool> state,
                             const CheckpointOptions& options);

}  // namespace tessera::exported
