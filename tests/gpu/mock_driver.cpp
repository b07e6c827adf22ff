// The calls that TVM makes to the CUDA driver and runtime, served by the emulator.
// MOCK_GPUS lists compute capabilities, such as "80 90". Each allocation is noted in MOCK_LOG.
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

#include <chrono>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

#define UNCHECKED  // the mock's kernels have no hooks, and its memory is not declared
#include "emulator_runtime.cpp"

namespace {
const int NO_SUCH_DEVICE = 101, NO_BINARY_FOR_GPU = 209, LAUNCH_FAILED = 719;
enum Attribute { MULTIPROCESSORS = 16, L2_BYTES = 38, MAJOR = 75, MINOR = 76 };
thread_local int device;
std::mutex launching;

std::vector<int> gpus() {
  std::istringstream text(getenv("MOCK_GPUS"));
  std::vector<int> found;
  for (int capability; text >> capability;) found.push_back(capability);
  return found;
}
}  // namespace

extern "C" {
int cudaGetDeviceCount(int* count) { *count = gpus().size(); return 0; }
int cudaGetDevice(int* current) { *current = device; return 0; }
int cudaSetDevice(int n) { device = n; return n < (int)gpus().size() ? 0 : NO_SUCH_DEVICE; }
int cuDeviceGetName(char* name, int size, int n) { snprintf(name, size, "Mock %d", gpus()[n]); return 0; }
int cudaDeviceGetAttribute(int* value, int attribute, int n) {
  *value = attribute == MAJOR ? gpus()[n] / 10 : attribute == MINOR ? gpus()[n] % 10
         : attribute == L2_BYTES ? 4096 : attribute == MULTIPROCESSORS ? 4 : 1024;
  return 0;
}

int cudaMalloc(void** start, size_t size) {
  FILE* log = fopen(getenv("MOCK_LOG"), "a");
  fprintf(log, "%d %d %zu\n", getpid(), device, size);
  fclose(log);
  *start = memset(aligned_alloc(256, size / 256 * 256 + 256), 0xff, size);
  return 0;
}
int cudaMemGetInfo(size_t* free, size_t* total) { *free = *total = 1 << 30; return 0; }
int cudaMallocHost(void** start, size_t size) { *start = aligned_alloc(256, size + 256); return 0; }
int cudaFreeHost(void* start) { free(start); return 0; }
int cudaFree(void* start) { free(start); return 0; }
int cudaMemcpyAsync(void* to, void* from, size_t size) { memcpy(to, from, size); return 0; }

int cudaEventCreate(double** event) { *event = new double; return 0; }
int cudaEventDestroy(double* event) { delete event; return 0; }
int cudaEventRecord(double* event) {
  auto now = std::chrono::steady_clock::now().time_since_epoch();
  *event = std::chrono::duration<double, std::milli>(now).count();
  return 0;
}
int cudaEventElapsedTime(float* time, double* start, double* end) { *time = *end - *start; return 0; }

// A "cubin" names its architecture, and the library that mock_nvcc.py made.
int cuModuleLoadData(void** module, const char* cubin) {
  int wanted, found = gpus()[device];
  char path[4096];
  sscanf(cubin, "sm_%d %4095[^\n]", &wanted, path);
  if (wanted / 10 != found / 10 || wanted > found) return NO_BINARY_FOR_GPU;
  return !(*module = dlopen(path, RTLD_NOW));
}
int cuModuleGetFunction(void** function, void* module, const char* name) {
  return !(*function = dlsym(module, (std::string("enter_") + name).c_str()));
}
int cuLaunchKernelEx(const unsigned* config, void (*entry)(int64_t*), int64_t* addresses) {
  std::lock_guard<std::mutex> alone(launching);
  return emulator_launch(entry, addresses, config[0], config[3], config[6]) ? LAUNCH_FAILED : 0;
}

const char* cudaGetErrorName() { return "a mock's error"; }
const char* cudaGetErrorString() { return cudaGetErrorName(); }
int cuGetErrorName(int, const char** name) { *name = cudaGetErrorName(); return 0; }
int cuGetErrorString(int, const char** name) { return cuGetErrorName(0, name); }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuModuleUnload) SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaGetLastError) SUCCEEDS(cudaPeekAtLastError) SUCCEEDS(cudaStreamSynchronize)
#define FAILS(name) int name() { return 1; }
FAILS(cuTensorMapEncodeTiled) FAILS(cudaGetDeviceProperties)
FAILS(cudaGraphDestroy) FAILS(cudaGraphExecDestroy) FAILS(cudaGraphInstantiate)
FAILS(cudaGraphLaunch) FAILS(cudaMemcpyPeerAsync)
FAILS(cudaStreamBeginCapture) FAILS(cudaStreamCreate) FAILS(cudaStreamCreateWithFlags)
FAILS(cudaStreamDestroy) FAILS(cudaStreamEndCapture) FAILS(cudaStreamWaitEvent)
}
