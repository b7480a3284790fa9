// A custom device for Paddle, named "toy", whose memory is the host's. It has no kernels, so Paddle
// runs its own ops for it on the CPU.
#include <cstdlib>

#include "paddle/phi/backends/device_ext.h"

void InitPlugin(CustomRuntimeParams* params) {
  PADDLE_CUSTOM_RUNTIME_CHECK_VERSION(params);
  params->device_type = const_cast<char*>("toy");
  params->sub_device_type = const_cast<char*>("1");
  C_DeviceInterface& device = *params->interface;
  device = {sizeof device};

  const auto nothing = [](auto...) { return C_SUCCESS; };
  device.set_device = device.synchronize_device = nothing;
  device.create_stream = nothing;
  device.destroy_stream = device.synchronize_stream = nothing;
  device.create_event = nothing;
  device.record_event = device.stream_wait_event = nothing;
  device.destroy_event = device.synchronize_event = nothing;

  device.device_memory_allocate = [](C_Device, void** memory, size_t bytes) {
    return (*memory = std::malloc(bytes)) ? C_SUCCESS : C_FAILED;
  };
  device.device_memory_deallocate = [](C_Device, void* memory, size_t) {
    return std::free(memory), C_SUCCESS;
  };
  device.memory_copy_h2d = device.memory_copy_d2h =
      device.memory_copy_d2d = [](C_Device, void* to, const void* from, size_t bytes) {
        return std::memcpy(to, from, bytes), C_SUCCESS;
      };
  device.get_device = [](C_Device current) { return current->id = 0, C_SUCCESS; };
  device.get_device_count = [](size_t* count) { return *count = 1, C_SUCCESS; };
  device.get_device_list = [](size_t* ids) { return *ids = 0, C_SUCCESS; };
  device.device_min_chunk_size = [](C_Device, size_t* bytes) { return *bytes = 64, C_SUCCESS; };
  device.device_memory_stats = [](C_Device, size_t* total, size_t* free) {
    return *total = *free = 1 << 26, C_SUCCESS;
  };
}
