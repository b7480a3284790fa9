// Makes an op from the attributes that Paddle passes to a kernel or a sharding rule.
#pragma once

#include "custom_ops/compat/kernel_context.h"
#include "custom_ops/core/op.h"

namespace fused_rope {

inline std::unique_ptr<Op> ParseOp(const Schema& schema, const StoredAttributes& stored) {
  return Op::Make(schema, [&](const Attributes& attributes) {
    for (size_t i = 0; i < attributes.size(); ++i) {
      attributes[i].Visit([&](auto& member, auto as) {
        member = as.Value(paddle::any_cast<const typename decltype(as)::Type&>(stored.at(i)));
      });
    }
  });
}

}  // namespace fused_rope
