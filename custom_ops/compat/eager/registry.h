// Paddle has two registries of custom ops: one for programs, and one for eager calls. Its Python
// loader fills both.
#pragma once

namespace fused_rope {

// Puts every op into the one for programs. False if this Paddle exports no function for that.
bool RegisterForPrograms();

}  // namespace fused_rope
