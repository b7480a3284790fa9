// A float64 matrix that a program holds, such as a layer's frequencies, on the device of `beside`.
//
// Paddle's assign_value uploads its numbers on every run, from a temporary that a CUDA graph goes
// on reading after it is freed.
#include <charconv>
#include <mutex>
#include <tuple>

#include "custom_ops/core/op.h"

namespace fused_rope {
namespace {

constexpr size_t kDigitsPerNumber = 16;

// A CUDA graph may hold a cached matrix's address, so none is ever freed. Matrices beyond these
// limits are written on every run.
constexpr size_t kMaxCached = 256;
constexpr int64_t kMaxNumbersCached = 8192;

class Constant : public Op {
 public:
  Attributes DeclareAttributes() override {
    return {{"rows", &rows_}, {"hex", &hex_}, {"read_only", &read_only_}};
  }

  void CheckShapes(const Inputs&) const override {}
  void CheckDTypes(const Inputs&) const override {}
  Shapes OutputShapes(const Inputs&) const override {
    return {Shape{common::DDim{rows_, Count() / rows_}}};
  }
  DTypes OutputDTypes(DataType) const override { return {DataType::FLOAT64}; }

  Alignment Align(const Inputs& inputs) const override {
    Alignment::Labels as_it_is;
    for (int dim = 0; dim < inputs[0].shape.rank(); ++dim) as_it_is[dim] = dim;
    return {{as_it_is}, {Alignment::Labels{}}};
  }

  void Launch(const Tensors&, Tensors& outputs, const Device& device) const override {
    Tensor& out = outputs[0];
    if (!read_only_ || Count() > kMaxNumbersCached) return Write(out, device);

    using Key = std::tuple<int, int, std::string>;
    static auto& cache = *new std::map<Key, Tensor>;  // At exit, Paddle's allocator may be gone.
    static std::mutex mutex;
    const Key key{device.gpu(), rows_, hex_};
    const std::lock_guard lock(mutex);
    if (const auto found = cache.find(key); found != cache.end()) return void(out = found->second);
    Write(out, device);
    // During a capture, nothing has been written yet.
    if (cache.size() == kMaxCached || device.IsCapturing()) return;
    device.Wait();  // Other streams may read it next.
    cache.emplace(key, out);
  }

 private:
  void Parse() override {
    Require(rows_ > 0 && !hex_.empty() && hex_.size() % (rows_ * kDigitsPerNumber) == 0,
            "hex must have 16 digits for each number of ", rows_, " equal rows, got ", hex_.size());
  }

  int64_t Count() const { return hex_.size() / kDigitsPerNumber; }

  double NumberAt(int64_t i) const {
    const char *first = &hex_[i * kDigitsPerNumber], *last = first + kDigitsPerNumber;
    uint64_t bits = 0;
    Require(std::from_chars(first, last, bits, 16).ptr == last, "hex must be hexadecimal digits");
    return BitCast<double>(bits);
  }

  void Write(Tensor& out, const Device& device) const {
    ConstantParams params{};
    for (int64_t first = 0; first < Count(); first += params.count) {
      params.out = static_cast<double*>(ElementOf(out, first));
      params.count = std::min<int64_t>(Count() - first, ConstantParams::kMaxCount);
      for (int i = 0; i < params.count; ++i) params.values[i] = NumberAt(first + i);
      device.Run(params);
    }
  }

  int rows_ = 1;
  std::string hex_ = std::string(kDigitsPerNumber, '0');  // Each number's bits, row by row.
  // Only our ops read the result, so every run may share one. Paddle's may overwrite an input.
  bool read_only_ = false;
};

[[maybe_unused]] const bool kDefined =
    Define<Constant>({"fused_rope_constant", {}, {"beside"}, {"constant"}, kReadsViews});

}  // namespace
}  // namespace fused_rope
