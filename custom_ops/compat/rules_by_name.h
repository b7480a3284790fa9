// What PD_REGISTER_SPMD_RULE does, for a name and a number of attributes that are not constants.
#pragma once

#include "paddle/phi/core/distributed/auto_parallel/inferspmd_utils.h"

namespace fused_rope {

inline void RegisterRuleByName(const std::string& name, phi::distributed::InferSpmdFn rule,
                               phi::distributed::InferSpmdFn reverse) {
  phi::distributed::SpmdRuleFactory::Instance().InsertSpmdRule(name, {rule, reverse});
}

namespace {

// How many attributes the caller passed. The context neither tells that nor checks an index, so
// this reads its private member, which C++ lets an explicit instantiation name.
size_t AttributeCount(const phi::distributed::InferSpmdContext& context);

template <auto kAttributes>
struct AttributeCounter {
  friend size_t AttributeCount(const phi::distributed::InferSpmdContext& context) {
    return (context.*kAttributes).size();
  }
};
template struct AttributeCounter<&phi::distributed::InferSpmdContext::attrs_>;

}  // namespace

}  // namespace fused_rope
