// Launches a compiled GPU kernel from a recipe that gpu_launch.py wrote when it was planned.
#include <cstdint>
#include <cstring>

namespace {

// The CUDA driver's functions, found by the caller, so that this builds without CUDA's headers.
struct Driver {
  int (*launch)(void* function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared, void* stream,
                void** parameters, void** extra);
  int (*encode)(void* map, int type, uint32_t rank, void* address, const uint64_t* sizes, const uint64_t* strides,
                const uint32_t* box, const uint32_t* steps, int interleave, int swizzle, int promotion, int fill);
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*primary_context)(void** context, int device);
} driver;

constexpr int kMostWords = 1024, kMostMaps = 16, kMostDimensions = 5, kInvalidValue = 1, kL2Lines128 = 2;

// The words of a launch: this, then one for each parameter, then the maps.
struct Launch {
  int64_t function, device, stream, programs, threads, shared_bytes, parameters, maps;
};

// A TMA descriptor, with the innermost dimension first and strides in bytes.
struct Map {
  int64_t parameter, address, type, rank, swizzle;
  uint64_t sizes[kMostDimensions], strides[kMostDimensions], box[kMostDimensions];
};

}  // namespace

extern "C" void use_driver(const Driver* functions) { driver = *functions; }

// `recipe` is a count of words and of patches, the words, then the patches: which word takes which of `values`.
extern "C" int launch(const int64_t* recipe, const int64_t* values) {
  if (recipe[0] > kMostWords) return kInvalidValue;
  int64_t words[kMostWords];
  std::memcpy(words, recipe + 2, recipe[0] * sizeof(int64_t));
  for (const int64_t *patch = recipe + 2 + recipe[0], *end = patch + 2 * recipe[1]; patch < end; patch += 2)
    words[patch[0]] = values[patch[1]];
  Launch call;
  std::memcpy(&call, words, sizeof call);
  if (call.programs > INT32_MAX || call.maps > kMostMaps) return kInvalidValue;

  void* context = nullptr;  // A thread that has only allocated from PyTorch's cache has none yet.
  if (int error = driver.get_context(&context)) return error;
  if (!context) {
    if (int error = driver.primary_context(&context, call.device)) return error;
    if (int error = driver.set_context(context)) return error;
  }

  int64_t* const first = words + sizeof(Launch) / sizeof(int64_t);
  void* parameters[kMostWords];
  for (int64_t at = 0; at < call.parameters; ++at) parameters[at] = first + at;
  alignas(128) char encoded[kMostMaps][128];
  for (int64_t at = 0; at < call.maps; ++at) {
    Map map;
    std::memcpy(&map, first + call.parameters + at * (sizeof(Map) / sizeof(int64_t)), sizeof map);
    uint32_t box[kMostDimensions], steps[kMostDimensions];
    for (int dim = 0; dim < kMostDimensions; ++dim) box[dim] = map.box[dim], steps[dim] = 1;
    parameters[map.parameter] = encoded[at];
    if (int error = driver.encode(encoded[at], map.type, map.rank, reinterpret_cast<void*>(map.address), map.sizes,
                                  map.strides + 1, box, steps, 0, map.swizzle, kL2Lines128, 0))
      return error;
  }
  return driver.launch(reinterpret_cast<void*>(call.function), call.programs, 1, 1, call.threads, 1, 1,
                       call.shared_bytes, reinterpret_cast<void*>(call.stream), parameters, nullptr);
}
