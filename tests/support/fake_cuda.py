"""Stand-ins for nvcc and the driver."""

import subprocess

# One H100, whose memory is the host's, and on which any cubin writes a 1. The CUDA runtime refuses it.
_DRIVER = r"""
#include <stdlib.h>
#include <string.h>
int cuInit() { return STATUS; }
int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGet(int* device) { return *device = 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "Fake H100"), 0; }
int cuDeviceGetUuid_v2() { return 0; }
int cuDeviceGetAttribute(int* value, int which) { return *value = which == 75 ? 9 : which != 76, 0; }
int cuGetErrorName() { return 1; }
int cuCtxGetCurrent(long* context) { return *context = 1, 0; }
int cuModuleLoadData(void* module, char* image) { return memcmp(image + 1, "ELF", 3); }
int cuModuleGetFunction() { return 0; }
int cuMemAlloc_v2(void** memory, size_t size) { return !(*memory = calloc(1, size)); }
int cuMemcpyDtoH_v2(void* to, void* from, size_t size) { return !memcpy(to, from, size); }
int cuLaunchKernel(void* function, int gx, int gy, int gz, int bx, int by, int bz, int shared, void* stream,
                   int*** parameters) { return **parameters[0] = 1, 0; }
"""


def fake_driver(folder, version=13000, status=0):
    """Gives the environment of a process that sees it."""
    flags = ["-shared", "-fPIC", f"-DVERSION={version}", f"-DSTATUS={status}", "-o", folder / "libcuda.so.1"]
    subprocess.run(["gcc", "-xc", "-", *flags], input=_DRIVER, text=True, check=True)
    return {"LD_LIBRARY_PATH": folder}


def fake_nvcc(folder, version, archs="sm_80 sm_90 sm_100"):
    path = folder / "bin/nvcc"
    path.parent.mkdir(parents=True)
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "V{version}" || echo {archs}\n')
    path.chmod(0o755)
    return path
