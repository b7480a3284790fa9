#include "custom_ops/python/registry.h"

#include "custom_ops/named_op.h"

namespace fused_rope {

// paddle::framework::RegisterOperatorWithMetaInfoMap, from libpaddle, which ships no header for it.
// Newer versions return the ops that they added. The symbol tells which kind this is.
using AddedOps = std::unordered_map<std::string, std::vector<paddle::OpMetaInfo>>;
[[gnu::weak, gnu::visibility("default")]] AddedOps
RegisterAndList(const paddle::OpMetaInfoMap&, void*) asm(
    "_ZN6paddle9framework31RegisterOperatorWithMetaInfoMapB5cxx11ERKNS_13OpMetaInfoMapEPv");
[[gnu::weak, gnu::visibility("default")]] void Register(const paddle::OpMetaInfoMap&, void*) asm(
    "_ZN6paddle9framework31RegisterOperatorWithMetaInfoMapERKNS_13OpMetaInfoMapEPv");

void RegisterForPrograms() {
  RegisterNamedOps();
  const paddle::OpMetaInfoMap& ops = paddle::OpMetaInfoMap::Instance();
  if (RegisterAndList) return void(RegisterAndList(ops, nullptr));
  Require<std::runtime_error>(Register, "this Paddle has no RegisterOperatorWithMetaInfoMap");
  Register(ops, nullptr);
}

}  // namespace fused_rope
