// All of libfused_rope_ops.so, which is for C++ inference: loading it offers every op to Paddle.
#include "custom_ops/named_op.h"

[[maybe_unused]] static const bool kRegistered = (fused_rope::RegisterNamedOps(), true);
