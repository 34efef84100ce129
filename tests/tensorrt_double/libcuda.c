/* The driver under the real CUDA packages, to check what they pass on. Its GPU's memory is the host's. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_FOUND = 500 };
enum { NON_BLOCKING = 1, BLOCKING_SYNC_WITHOUT_TIMING = 3 };

static char context, stream, event;
static __thread int depth;
/* Pushes, allocations, streams and events that were not undone. */
int outstanding;

#define NEED(condition, error) if (!(condition)) return error
#define CURRENT NEED(depth, INVALID_CONTEXT)
#define ON(handle) CURRENT; NEED(handle == &stream, INVALID_HANDLE)

int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = 0; return ordinal ? INVALID_DEVICE : 0; }
int cuDeviceGetName(char *name, int length, int device) { snprintf(name, length, "Orin"); return 0; }
int cuDeviceComputeCapability(int *major, int *minor, int device) { *major = 8; *minor = 7; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 8 : which == 76 ? 7 : 0; return 0; }
int cuDevicePrimaryCtxRetain(void **result, int device) { *result = &context; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxPushCurrent_v2(void *pushed) { NEED(pushed == &context, INVALID_CONTEXT); depth++; outstanding++; return 0; }
int cuCtxPopCurrent_v2(void **popped) { CURRENT; *popped = &context; depth--; outstanding--; return 0; }
/* PyCUDA calls it at exit. */
int cuCtxDetach(void *detached) { return cuCtxPopCurrent_v2(&detached); }
int cuMemAlloc_v2(void **memory, size_t size) { CURRENT; *memory = malloc(size); outstanding++; return 0; }
int cuMemHostAlloc(void **memory, size_t size, unsigned flags) { return cuMemAlloc_v2(memory, size); }
int cuMemFree_v2(void *memory) { CURRENT; free(memory); outstanding--; return 0; }
int cuMemFreeHost(void *memory) { return cuMemFree_v2(memory); }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size, void *on) { ON(on); memcpy(to, from, size); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size, void *on) { ON(on); memcpy(to, from, size); return 0; }
int cuStreamSynchronize(void *on) { ON(on); return 0; }
int cuStreamDestroy_v2(void *on) { ON(on); outstanding--; return 0; }
int cuEventSynchronize(void *which) { CURRENT; NEED(which == &event, INVALID_HANDLE); return 0; }
int cuEventRecord(void *which, void *on) { ON(on); return cuEventSynchronize(which); }
int cuEventDestroy_v2(void *which) { outstanding--; return cuEventSynchronize(which); }

int cuStreamCreate(void **result, unsigned flags) {
    CURRENT;
    NEED(flags == NON_BLOCKING, INVALID_VALUE);
    *result = &stream;
    outstanding++;
    return 0;
}

int cuEventCreate(void **result, unsigned flags) {
    CURRENT;
    NEED(flags == BLOCKING_SYNC_WITHOUT_TIMING, INVALID_VALUE);
    *result = &event;
    outstanding++;
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, size_t flags, int *status) {
    char second_version[256];
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    snprintf(second_version, sizeof second_version, "%s_v2", name);
    *function = dlsym(self, second_version) ?: dlsym(self, name);
    return *function ? 0 : NOT_FOUND;
}
