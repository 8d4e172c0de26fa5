/* Stands in for the CUDA driver, cudart, cuBLAS and cuDNN, so that ONNX Runtime's real CUDA
 * provider runs without a card. Kernels do nothing, so results mean nothing, but the calls that cost
 * time on a card are counted. recording_cuda.py adds every other call, as a success. */
#define _GNU_SOURCE
#include <driver_types.h>
#include <malloc.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Read and set from Python. */
_Atomic long launches, graph_launches, synchronisations, uploads, uploaded_bytes, held_bytes,
    peak_bytes, plans, convolutions, tensor_core_convolutions, failing_launches;

static __thread int last_error, current_card, capturing;

static long setting(const char *name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}
static long card_bytes(int card) { return setting("CARD_MIB", 24576) << 20 >> card; }
static int capability(void) { return setting("CARD_CAPABILITY", 86); }

/* A process loses its context for good once it sees a file with its own number. */
static int sticky(void) {
  static int lost;
  char path[4096];
  if (!lost && getenv("CARD_FAULTS")) {
    snprintf(path, sizeof path, "%s/%d", getenv("CARD_FAULTS"), getpid());
    lost = !access(path, F_OK);
  }
  return lost ? cudaErrorIllegalAddress : 0;
}

static int launch(void) {
  int sm = capability(), built = sm == 75 || sm / 10 == 8 || sm == 90 || sm == 120;
  launches += !capturing;
  if (failing_launches > 0 && failing_launches--) return last_error = cudaErrorLaunchOutOfResources;
  return last_error = built ? sticky() : cudaErrorNoKernelImageForDevice;
}
int __cudaLaunchKernel() { return launch(); }
int cudaLaunchKernel() { return launch(); }
int cudaLaunchKernelExC() { return launch(); }
int cudaPeekAtLastError() { return last_error; }
int cudaGetLastError() { int error = last_error; last_error = 0; return error; }
const char *cudaGetErrorName(int error) { return "cudaError"; }
const char *cudaGetErrorString(int error) {
  switch (error) {
  case cudaErrorMemoryAllocation: return "out of memory";
  case cudaErrorNoKernelImageForDevice: return "no kernel image is available for execution on the device";
  case cudaErrorLaunchOutOfResources: return "too many resources requested for launch";
  default: return "an illegal memory access was encountered";
  }
}
int cuGetErrorString(int error, const char **text) {
  *text = error == cudaErrorNoDevice ? "no CUDA-capable device is detected" : cudaGetErrorString(error);
  return 0;
}

int cudaStreamSynchronize() { synchronisations++; return sticky(); }
int cudaDeviceSynchronize() { return cudaStreamSynchronize(); }
int cudaEventSynchronize() { return cudaStreamSynchronize(); }
int cuCtxSynchronize() { return sticky(); }

int cudaStreamBeginCapture() { capturing = 1; return 0; }
int cudaStreamEndCapture(void *stream, void **graph) { capturing = 0; *graph = malloc(1); return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = capturing; return 0; }
int cudaGraphLaunch() { graph_launches++; return sticky(); }

int cudaMalloc(void **block, size_t size) {
  if (capturing) return cudaErrorStreamCaptureUnsupported;
  if (held_bytes + size > card_bytes(current_card)) return cudaErrorMemoryAllocation;
  held_bytes += malloc_usable_size(*block = calloc(1, size));
  if (held_bytes > peak_bytes) peak_bytes = held_bytes;
  return 0;
}
int cudaFree(void *block) { held_bytes -= malloc_usable_size(block); free(block); return 0; }
int cudaMallocHost(void **block, size_t size) { *block = calloc(1, size); return 0; }
int cudaHostAlloc(void **block, size_t size) { return cudaMallocHost(block, size); }
int cudaFreeHost(void *block) { free(block); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) {
  if (kind == cudaMemcpyHostToDevice) uploads++, uploaded_bytes += size;
  /* Shapes pass through the device too, and must come back as they were. */
  if (size <= 64) memmove(to, from, size);
  else if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return sticky();
}
int cudaMemsetAsync(void *to, int value, size_t size) { memset(to, value, size < 64 ? size : 64); return 0; }
int cudaMemcpy(void *to, const void *from, size_t size, int kind) { return cudaMemcpyAsync(to, from, size, kind); }

/* Each card has half the memory of the one before. */
int cuInit() { return setting("CARD_COUNT", 1) ? setting("CARD_DRIVER_ERROR", 0) : cudaErrorNoDevice; }
int cuDeviceGetCount(int *count) { *count = setting("CARD_COUNT", 1); return 0; }
int cudaGetDeviceCount(int *count) { return cuDeviceGetCount(count); }
int cuDeviceGet(int *card, int index) { *card = index; return 0; }
int cudaGetDevice(int *card) { *card = current_card; return 0; }
int cudaSetDevice(int card) { current_card = card; return 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int card) { *context = card + 1; return 0; }
int cuCtxPushCurrent_v2(intptr_t context) { return cudaSetDevice(context - 1); }
int cuDeviceGetName(char *name, int size) { snprintf(name, size, "Recording Card %d", capability()); return 0; }
int cuMemGetInfo_v2(size_t *unused, size_t *total) {
  *unused = (*total = card_bytes(current_card)) - held_bytes;
  return 0;
}
int cudaMemGetInfo(size_t *unused, size_t *total) { return cuMemGetInfo_v2(unused, total); }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaDriverGetVersion(int *version) { return cudaRuntimeGetVersion(version); }
int cuDeviceGetAttribute(int *value, int which) {
  *value = which == cudaDevAttrComputeCapabilityMajor ? capability() / 10
         : which == cudaDevAttrComputeCapabilityMinor ? capability() % 10 : 1024;
  return 0;
}
int cudaDeviceGetAttribute(int *value, int which) { return cuDeviceGetAttribute(value, which); }
int cudaGetDeviceProperties(struct cudaDeviceProp *card, int index) {
  *card = (struct cudaDeviceProp){
      .major = capability() / 10, .minor = capability() % 10, .totalGlobalMem = card_bytes(index),
      .warpSize = 32, .multiProcessorCount = 80, .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = 1536, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535}, .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = 99 << 10, .sharedMemPerMultiprocessor = 100 << 10};
  return cuDeviceGetName(card->name, sizeof card->name);
}

/* cuDNN offers two engines for each convolution, the better of which uses tensor cores. */
enum { PLAN = 5, HEURISTIC_RESULTS = 202, ENGINE = 300, SHARED_MEMORY = 304, PLAN_CONFIG = 401,
       WORKSPACE = 402, ENGINE_INDEX = 1301, NUMERICAL_NOTE = 1303 };
typedef struct { int kind, tensor_cores; } Descriptor;

size_t cudnnGetVersion() { return 92800; }
int cudnnBackendCreateDescriptor(int kind, Descriptor **made) {
  (*made = calloc(1, sizeof **made))->kind = kind;
  return 0;
}
int cudnnBackendDestroyDescriptor(Descriptor *made) { free(made); return 0; }
int cudnnBackendFinalize(Descriptor *made) { plans += made->kind == PLAN; return 0; }
int cudnnBackendSetAttribute(Descriptor *of, int name, int type, int64_t count, Descriptor **values) {
  if (name == PLAN_CONFIG) of->tensor_cores = values[0]->tensor_cores;
  return 0;
}
int cudnnBackendGetAttribute(Descriptor *of, int name, int type, int64_t room, int64_t *count, void *values) {
  if (count) *count = name == HEURISTIC_RESULTS ? 2 : name == NUMERICAL_NOTE ? of->tensor_cores : name == ENGINE;
  if (!room || !values) return 0;
  if (name == HEURISTIC_RESULTS || name == ENGINE) (*(Descriptor **)values)->tensor_cores = name != ENGINE || of->tensor_cores;
  if (name == NUMERICAL_NOTE || name == SHARED_MEMORY) *(int *)values = 0;
  if (name == WORKSPACE || name == ENGINE_INDEX) *(int64_t *)values = 0;
  return 0;
}
int cudnnBackendExecute(void *handle, Descriptor *plan) {
  convolutions++, tensor_core_convolutions += plan->tensor_cores, launches += !capturing;
  return 0;
}
int cudnnGetReductionWorkspaceSize(void *a, void *b, void *c, void *d, size_t *size) { return *size = 0; }
int cudnnGetReductionIndicesSize(void *a, void *b, void *c, void *d, size_t *size) { return *size = 0; }
