// Makes an op from the attributes that Paddle passes to a kernel or a sharding rule.
#pragma once

#include "custom_ops/compat/kernel_context.h"
#include "custom_ops/core/op.h"

namespace fused_rope {

inline std::unique_ptr<Op> ParseOp(const Schema& schema, const StoredAttributes& stored) {
  return Op::Make(schema, [&](const Attributes& attributes) {
    for (size_t i = 0; i < attributes.size(); ++i) {
      attributes[i].Visit([&](auto& member) {
        const auto& value = paddle::any_cast<const decltype(AsStored(member))&>(stored.at(i));
        if constexpr (std::is_same_v<decltype(member), double&>) {
          member = BitCast<double>(value);
        } else {
          member = value;
        }
      });
    }
  });
}

}  // namespace fused_rope
