#include "custom_ops/python/registry.h"

#include "custom_ops/named_op.h"
#include "custom_ops/python/recording.h"

namespace fused_rope {

// paddle::framework::RegisterOperatorWithMetaInfoMap, from libpaddle, which ships no header for it.
// Newer versions return the ops that they added. The symbol tells which kind this is.
using OpsByName = std::unordered_map<std::string, std::vector<paddle::OpMetaInfo>>;
[[gnu::weak, gnu::visibility("default")]] OpsByName
RegisterAndList(const paddle::OpMetaInfoMap&, void*) asm(
    "_ZN6paddle9framework31RegisterOperatorWithMetaInfoMapB5cxx11ERKNS_13OpMetaInfoMapEPv");
[[gnu::weak, gnu::visibility("default")]] void Register(const paddle::OpMetaInfoMap&, void*) asm(
    "_ZN6paddle9framework31RegisterOperatorWithMetaInfoMapERKNS_13OpMetaInfoMapEPv");

void RegisterForPrograms() {
  const paddle::OpMetaInfoMap& ops = paddle::OpMetaInfoMap::Instance();
  // Paddle 2.6 would warn on meeting the recorders again, and crashes if their entries are freed.
  OpsByName& offered = const_cast<OpsByName&>(ops.GetMap());
  static const OpsByName::node_type withdrawn[] = {offered.extract(kLinearRecorder),
                                                   offered.extract(kRecorder)};
  RegisterNamedOps();
  if (RegisterAndList) return void(RegisterAndList(ops, nullptr));
  Require<std::runtime_error>(Register, "this Paddle has no RegisterOperatorWithMetaInfoMap");
  Register(ops, nullptr);
}

}  // namespace fused_rope
