/* A mock CUDA driver, with as much as Triton's launcher calls, and the arithmetic that NumPy lacks.
   A device's number is its compute capability. A launch calls back into Python. */
#include <fenv.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>

typedef struct { unsigned grid[3], threads[3], shared_bytes; } LaunchConfig;

static int (*on_launch)(void *function, unsigned blocks, unsigned threads, unsigned shared_bytes, void **parameters);
void set_launch_handler(void *handler) { on_launch = handler; }

int cuLaunchKernelEx(LaunchConfig *config, void *function, void **parameters, void **extra) {
  return on_launch(function, config->grid[0], config->threads[0], config->shared_bytes, parameters);
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  int shared_bytes = (device == 80 ? 163 : device == 90 || device == 100 ? 227 : 99) << 10;
  switch (attribute) {
    case 10: *value = 32; break;                   /* threads in a warp */
    case 16: *value = 2; break;                    /* processors: few, so that programs reuse their scratch */
    case 75: *value = device / 10; break;
    case 76: *value = device % 10; break;
    case 81: *value = shared_bytes + 1024; break;  /* of a processor */
    case 97: *value = shared_bytes; break;         /* of a block */
    default: *value = 0;
  }
  return 0;
}

static uintptr_t modules;
int cuModuleLoadData(void **module, void *image) { *module = (void *)__sync_add_and_fetch(&modules, 1); return 0; }
int cuModuleGetFunction(void **function, void *module, char *name) { *function = module; return 0; }
int cuFuncGetAttribute(int *value, int attribute, void *function) { *value = attribute ? 0 : 1024; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "the simulated GPU stopped"; return 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuInit) SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttribute) SUCCEEDS(cuPointerGetAttributes) SUCCEEDS(cuStreamIsCapturing)

void set_rounding(int mode) { fesetround((int[]){FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[mode]); }
void fma32(float *a, float *b, float *c, float *out, int n) { while (n--) out[n] = fmaf(a[n], b[n], c[n]); }
void fma64(double *a, double *b, double *c, double *out, int n) { while (n--) out[n] = fma(a[n], b[n], c[n]); }
