// In a static program, any exception but Paddle's own aborts the process.
#pragma once

#include "custom_ops/core/errors.h"
#include "paddle/phi/core/enforce.h"

namespace fused_rope {

template <typename Body>
auto WithPaddleErrors(Body&& body) {
  try {
    return body();
  } catch (const TypeError& error) {
#if FUSED_ROPE_PADDLE_HAS_TYPE_ERROR
    PADDLE_THROW(phi::errors::InvalidType("%s", error.what()));
#else
    PADDLE_THROW(phi::errors::InvalidArgument("%s", error.what()));
#endif
  } catch (const std::logic_error& error) {
    PADDLE_THROW(phi::errors::InvalidArgument("%s", error.what()));
  } catch (const std::runtime_error& error) {
    PADDLE_THROW(phi::errors::External("%s", error.what()));
  }
}

}  // namespace fused_rope
