/* A libcuda and an NVML that answer only the queries for versions and devices. They are no evidence of a GPU run.
   Compiled with -DCUDA_VERSION, -DRELEASE and -DINIT_STATUS. A negative INIT_STATUS aborts. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
int cuInit(unsigned flags) { if (INIT_STATUS < 0) abort(); return INIT_STATUS; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Stand-in A10"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 75 ? 8 : 6; return 0; }

#if CUDA_VERSION >= 12000 /* cuda-bindings finds every function through this one */
#define RESOLVE(name) if (!strcmp(symbol, #name)) *function = (void *)name
int cuGetProcAddress_v2(const char *symbol, void **function, int version, unsigned long long flags, int *status) {
    *function = NULL;
    RESOLVE(cuDriverGetVersion); RESOLVE(cuInit); RESOLVE(cuDeviceGetCount);
    RESOLVE(cuDeviceGet); RESOLVE(cuDeviceGetName); RESOLVE(cuDeviceGetAttribute);
    if (status) *status = !*function;
    return 0;
}
#endif

int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char *release, unsigned size) { snprintf(release, size, RELEASE); return 0; }
int nvmlShutdown(void) { return 0; }
