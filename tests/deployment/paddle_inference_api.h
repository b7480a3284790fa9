// Stands in for the header of Paddle's C++ inference package, which the wheel lacks. The wheel's
// libpaddle.so exports these functions. Their objects are opaque here.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace paddle {
struct AnalysisConfig {
  AnalysisConfig(const std::string& program, const std::string& weights);
  ~AnalysisConfig();
  void EnableNewIR(bool);
  alignas(std::max_align_t) char room_for_its_members[1 << 14];
};
}  // namespace paddle

namespace paddle_infer {
using Config = paddle::AnalysisConfig;

struct Tensor {
  void Reshape(const std::vector<int>&);
  std::vector<int> shape() const;
  template <typename T>
  void CopyFromCpu(const T*);
  template <typename T>
  void CopyToCpu(T*) const;
  static void operator delete(void* tensor) { ::operator delete(tensor); }  // Of unknown size.
};

struct Predictor {
  std::vector<std::string> GetInputNames();
  std::vector<std::string> GetOutputNames();
  std::unique_ptr<Tensor> GetInputHandle(const std::string&);
  std::unique_ptr<Tensor> GetOutputHandle(const std::string&);
  bool Run();
};

std::shared_ptr<Predictor> CreatePredictor(const Config&);
}  // namespace paddle_infer
