#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string_view>
#include <vector>

#include "custom_ops/kernels/cuda/launch.cuh"

namespace fused_rope::cuda {
namespace {

constexpr uint32_t kSharedBytesUnasked = 16 << 10;  // With any static ones, within CUDA's 48 KiB.

struct DeviceFacts {
  Card card;
  bool overlaps_launches;
};

__global__ void EmptyKernel() {}

DeviceFacts AskAbout(int device) {
  const auto get = [&](cudaDeviceAttr attribute) -> uint32_t {
    int value;
    Check(cudaDeviceGetAttribute(&value, attribute, device), "describe the device");
    return value;
  };
  // The loaded code decides, not the card: Hopper may be running PTX made for an older one.
  cudaFuncAttributes code;
  Check(cudaFuncGetAttributes(&code, EmptyKernel), "find code for this GPU in the build");
  const bool has_sm_90 = code.ptxVersion >= 90;
  return {{get(cudaDevAttrMultiProcessorCount), get(cudaDevAttrMaxThreadsPerMultiProcessor),
           get(cudaDevAttrMaxBlocksPerMultiprocessor), get(cudaDevAttrMaxSharedMemoryPerBlockOptin),
           2e3 * get(cudaDevAttrMemoryClockRate) * get(cudaDevAttrGlobalMemoryBusWidth) / 8,
           has_sm_90 && CUDART_VERSION >= 12000},
          has_sm_90 && GraphsCanOverlap()};
}

const DeviceFacts& CurrentFacts() {
  static std::vector<std::pair<std::once_flag, DeviceFacts>> devices([] {
    int count;
    Check(cudaGetDeviceCount(&count), "count the devices");
    return count;
  }());
  int device;
  Check(cudaGetDevice(&device), "name the current device");
  auto& known = devices.at(device);
  std::call_once(known.first, [&] { known.second = AskAbout(device); });
  return known.second;
}

// It asks for all that there is, so that no host thread lowers another's limit.
void AllowSharedMemory(const void* kernel, const Card& card) {
  cudaFuncAttributes code;
  Check(cudaFuncGetAttributes(&code, kernel), "describe a kernel");
  const int most = card.shared_bytes - code.sharedSizeBytes;
  if (code.maxDynamicSharedSizeBytes == most) return;
  Check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most),
        "allow a kernel its shared memory");
}

}  // namespace

const Card& CurrentCard() { return CurrentFacts().card; }

void LaunchUntyped(const void* kernel, const Launch& launch, cudaStream_t stream,
                   void** arguments) {
  const DeviceFacts& facts = CurrentFacts();
  if (launch.shared_bytes > kSharedBytesUnasked) AllowSharedMemory(kernel, facts.card);
  cudaLaunchAttribute overlap;
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{{launch.grid.x, launch.grid.y, launch.grid.z},
                                  {launch.block.x, launch.block.y, launch.block.z},
                                  launch.shared_bytes,
                                  stream,
                                  &overlap,
                                  facts.overlaps_launches};
  Check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

bool PrintsPlans() {
  static const char* const value = std::getenv("FUSED_ROPE_PRINT_PLANS");
  return value && std::string_view(value) == "1";
}

void PrintOnce(const std::string& line) {
  static std::mutex mutex;
  static std::set<std::string> printed;
  const std::lock_guard lock(mutex);
  if (printed.insert(line).second) std::fprintf(stderr, "fused_rope plan: %s\n", line.c_str());
}

}  // namespace fused_rope::cuda
