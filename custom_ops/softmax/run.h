// Checks the tensors of masked_softmax_dropout, allocates the outputs and launches the kernels.
#pragma once

#include "custom_ops/softmax/signature.h"
#include "custom_ops/tensors.h"

namespace fused_rope {

// The output and, if it is for a backward to follow, the seed that dropout drew.
std::vector<Tensor> SoftmaxForward(const std::vector<Tensor>& inputs, const SoftmaxOptions& options,
                                   bool saves_seed);

// The gradient of the scores and, if asked, of the mask.
std::vector<Tensor> SoftmaxBackward(const std::vector<Tensor>& inputs,
                                    const SoftmaxOptions& options, bool of_mask);

}  // namespace fused_rope
