#include "custom_ops/kernels/plan/launch.h"

#include <stdexcept>

namespace fused_rope::plan {
namespace {

constexpr const char* kDTypeNames[] = {"float16", "bfloat16", "float32", "float64"};
constexpr const char* kTableNames[] = {"", ", tables", ", float32 tables"};

std::ostream& operator<<(std::ostream& out, Dim3 x) {
  return out << x.x << 'x' << x.y << 'x' << x.z;
}

}  // namespace

int IndexOf(const Instance& instance) {
  const auto listed = kInstances.Of(instance.kernel);
  const Instance* found = std::find(listed.begin(), listed.end(), instance);
  if (found == listed.end()) throw std::logic_error("the plan has an instance that is not listed");
  return found - listed.begin();
}

uint32_t CheckedCount(int64_t count) {
  if (count > INT32_MAX) throw std::length_error("the tensors are too large for one launch");
  return count;
}

std::ostream& operator<<(std::ostream& out, const Instance& x) {
  out << kKernelNames.at(static_cast<int>(x.kernel)) << '<'
      << kDTypeNames[static_cast<int>(x.dtype)] << " x " << x.width;
  if (x.kernel < Kernel::kSoftmax) out << (x.pairing == Pairing::kHalf ? ", half" : ", adjacent");
  out << kTableNames[static_cast<int>(x.tables)];
  if (x.heads > 0) out << ", " << x.heads << " heads, " << x.threads << " threads";
  if (x.is_ragged) out << ", ragged";
  if (x.has_spans) out << ", spans";
  return out << '>';
}

std::ostream& operator<<(std::ostream& out, const Launch& x) {
  return out << x.instance << " grid " << x.grid << " block " << x.block << " shared "
             << x.shared_bytes;
}

std::ostream& operator<<(std::ostream& out, const Work& work) {
  out << "batch " << work.batch << " seq " << work.seq << " heads";
  for (const Part& part : work.parts) {
    if (part.heads > 0) out << ' ' << part.heads << 'x' << part.width;
  }
  return out << " window " << work.rotary_start << ':' << work.rotary_start + work.rotary_dim;
}

}  // namespace fused_rope::plan
