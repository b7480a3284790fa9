// Runs a language model that paddle.jit.save wrote with the fused ops, and prints the logits after
// the last token. docs/deployment.md says how to build it.
//
//   predict "$(python -m fused_rope_paddle --ops-library)" path/to/model 17 4 250
#include <dlfcn.h>

#include <cstdint>
#include <iostream>
#include <string>
#include <vector>

#include "paddle_inference_api.h"

int main(int argc, char** argv) {
  if (argc < 4) {
    std::cerr << "Usage: " << argv[0] << " OPS_LIBRARY MODEL TOKEN...\n";
    return 2;
  }
  // Before the process's first predictor, which is when Paddle registers custom ops.
  if (!dlopen(argv[1], RTLD_NOW)) {
    std::cerr << dlerror() << '\n';
    return 1;
  }

  const std::string model = argv[2];
  paddle_infer::Config config(model + ".json", model + ".pdiparams");
  config.EnableNewIR(true);  // Else Paddle registers them only for its old kind of program.
  const auto predictor = paddle_infer::CreatePredictor(config);

  std::vector<int64_t> tokens;
  for (int i = 3; i < argc; ++i) tokens.push_back(std::stoll(argv[i]));
  const auto input = predictor->GetInputHandle(predictor->GetInputNames()[0]);
  input->Reshape({1, static_cast<int>(tokens.size())});
  input->CopyFromCpu(tokens.data());
  if (!predictor->Run()) return 1;

  const auto output = predictor->GetOutputHandle(predictor->GetOutputNames()[0]);
  const size_t vocabulary = output->shape().back();
  std::vector<float> logits(tokens.size() * vocabulary);
  output->CopyToCpu(logits.data());
  for (size_t i = logits.size() - vocabulary; i < logits.size(); ++i) {
    std::cout << logits[i] << '\n';
  }
}
