#include "custom_ops/python/registry.h"

#include "custom_ops/named_op.h"
#include "custom_ops/python/recording.h"

namespace fused_rope {

// paddle::framework::RegisterOperatorWithMetaInfoMap, from libpaddle, which ships no header for it.
// Newer versions return the ops that they added. The symbol tells which kind this is.
using OpTable = std::unordered_map<std::string, std::vector<paddle::OpMetaInfo>>;
[[gnu::weak, gnu::visibility("default")]] OpTable
RegisterAndList(const paddle::OpMetaInfoMap&, void*) asm(
    "_ZN6paddle9framework31RegisterOperatorWithMetaInfoMapB5cxx11ERKNS_13OpMetaInfoMapEPv");
[[gnu::weak, gnu::visibility("default")]] void Register(const paddle::OpMetaInfoMap&, void*) asm(
    "_ZN6paddle9framework31RegisterOperatorWithMetaInfoMapERKNS_13OpMetaInfoMapEPv");

void RegisterForPrograms() {
  RegisterNamedOps();
  const paddle::OpMetaInfoMap& ops = paddle::OpMetaInfoMap::Instance();
  if (RegisterAndList) return void(RegisterAndList(ops, nullptr));
  Require<std::runtime_error>(Register, "this Paddle has no RegisterOperatorWithMetaInfoMap");

  // The older kind logs a warning for each op that it knows already, so the recorders step out.
  OpTable& table = const_cast<OpTable&>(ops.GetMap());
  OpTable recorders;
  for (const char* name : {kRecorder, kLinearRecorder}) recorders.insert(table.extract(name));
  Register(ops, nullptr);
  table.merge(recorders);
}

}  // namespace fused_rope
