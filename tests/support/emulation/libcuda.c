// A stand-in for libcuda.so.1, with the calls that Triton makes. driver.py sets the hooks.
#include <cuda.h>
#include <stdint.h>

CUresult (*on_launch)(const CUlaunchConfig *, CUfunction, void **);
int (*shared_bytes_of)(CUdevice);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    return on_launch(config, function, parameters);
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    static uintptr_t handles;
    *function = (CUfunction)++handles;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? shared_bytes_of(device) : 0;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

#define ANSWERS(call, answer) CUresult call { answer; return CUDA_SUCCESS; }
ANSWERS(cuPointerGetAttribute(void *out, CUpointer_attribute attribute, CUdeviceptr at), *(CUdeviceptr *)out = at)
ANSWERS(cuCtxGetCurrent(CUcontext *context), *context = (CUcontext)1)
ANSWERS(cuDeviceGet(CUdevice *device, int index), *device = index)
ANSWERS(cuModuleLoadData(CUmodule *module, const void *image), *module = (CUmodule)1)
ANSWERS(cuGetErrorString(CUresult error, const char **text), *text = "the emulation refused the call")
ANSWERS(cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value), )
ANSWERS(cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config), )

// Triton links against these, and has no reason to call them.
#define REFUSES(call) CUresult call { return CUDA_ERROR_NOT_SUPPORTED; }
REFUSES(cuCtxSetCurrent(CUcontext context))
REFUSES(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device))
REFUSES(cuCtxGetLimit(size_t *value, CUlimit limit))
REFUSES(cuCtxSetLimit(CUlimit limit, size_t value))
REFUSES(cuDriverGetVersion(int *version))
