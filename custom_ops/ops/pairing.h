// The attribute `pairing`: "half" or "adjacent", and in some ops more.
#pragma once

#include <string>

#include "custom_ops/core/errors.h"
#include "custom_ops/kernels/angles.h"

namespace fused_rope {

struct PairingAttribute {
  std::string stored = "half";

  Pairing kind{};
  bool from_adjacent = false;  // It is "adjacent_to_half".
  // It ends in ",unambiguous", which asks the op to refuse tables whose shape could mean two
  // things. Programs that were saved with those must still run, and an op never gets another
  // attribute.
  bool refuses_ambiguity = false;

  void Parse(bool may_be_from_adjacent, bool may_have_suffix) {
    const std::string start = stored.substr(0, stored.find(','));
    refuses_ambiguity = may_have_suffix && stored == start + ",unambiguous";
    const std::string& name = refuses_ambiguity ? start : stored;
    from_adjacent = may_be_from_adjacent && name == "adjacent_to_half";
    Require(from_adjacent || name == "half" || name == "adjacent",
            "pairing must be half or adjacent, got '", name, "'");
    kind = name == "adjacent" ? Pairing::kAdjacent : Pairing::kHalf;
  }
};

}  // namespace fused_rope
