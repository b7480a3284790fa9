// The switches of eager mode. Asking for them through Python would take a tenth of a small call.
#pragma once

#include <memory>

// From libpaddle, which ships no headers for these.
namespace paddle::imperative {
enum class AmpLevel { O0 = 0 };
class Tracer {
 public:
  bool HasGrad() const;
  AmpLevel GetAmpLevel() const;
  void SetAmpLevel(AmpLevel level);
};
}  // namespace paddle::imperative

namespace egr {
struct [[gnu::visibility("default")]] Controller {
  static thread_local std::shared_ptr<paddle::imperative::Tracer> tracer_;  // Null in static mode.
};
}  // namespace egr

namespace fused_rope {

using paddle::imperative::AmpLevel;

inline paddle::imperative::Tracer* Tracer() { return egr::Controller::tracer_.get(); }
inline bool IsGradEnabled() { return Tracer() && Tracer()->HasGrad(); }
inline bool IsAmpOn() { return Tracer() && Tracer()->GetAmpLevel() != AmpLevel::O0; }

class WithoutAmp {
 public:
  WithoutAmp() { Tracer()->SetAmpLevel(AmpLevel::O0); }
  WithoutAmp(const WithoutAmp&) = delete;
  WithoutAmp& operator=(const WithoutAmp&) = delete;
  ~WithoutAmp() { Tracer()->SetAmpLevel(before_); }

 private:
  const AmpLevel before_ = Tracer()->GetAmpLevel();
};

}  // namespace fused_rope
