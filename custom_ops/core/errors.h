// Bad input. These reach Python as ValueError and TypeError.
#pragma once

#include <sstream>
#include <stdexcept>

namespace fused_rope {

using ValueError = std::invalid_argument;

struct TypeError : std::logic_error {
  using std::logic_error::logic_error;
};

template <typename Error = ValueError, typename... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Raise(const Parts&... message) {
  std::ostringstream text;
  (text << ... << message);
  throw Error(text.str());
}

// The parts are formatted only on failure.
template <typename Error = ValueError, typename... Parts>
void Require(bool condition, const Parts&... message) {
  if (!condition) Raise<Error>(message...);
}

}  // namespace fused_rope
