/* A stand-in for libEGL over the simulated driver's 8 GPUs. Device 0 is a software renderer, and device d is
 * GPU 3d mod 8, so that its numbers agree with CUDA's almost nowhere. Like the real one, it can start CUDA.
 *
 * SIM_EGL=old leaves out the UUID extension. SIM_EGL=uuid has only that one. SIM_EGL=crash exits.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 9, DEVICE_UUID = 0x335C, CUDA_DEVICE = 0x323A };

static int is(const char *kind) { return getenv("SIM_EGL") && !strcmp(getenv("SIM_EGL"), kind); }
static void *cuda(const char *name) { return dlsym(dlopen("libcuda.so.1", RTLD_NOW), name); }

/* A handle is the device's number plus one. */
static int gpu_of(intptr_t handle) { return handle == 1 ? -1 : 3 * (handle - 1) % 8; }

static unsigned list(int most, intptr_t *handles, int *count) {
    if (is("crash")) _Exit(134);
    ((int (*)(unsigned))cuda("cuInit"))(0);
    for (*count = 0; *count < DEVICES && *count < most; ++*count) handles[*count] = *count + 1;
    return 1;
}

static unsigned binary(intptr_t handle, int name, int most, void *value, int *size) {
    if (name != DEVICE_UUID || most < 16 || gpu_of(handle) < 0) return 0;
    memset(value, gpu_of(handle) * 0x11, *size = 16);
    return 1;
}

static unsigned attribute(intptr_t handle, int name, intptr_t *value) {
    unsigned char uuid[16];
    int (*uuid_of)(void *, int) = cuda("cuDeviceGetUuid");
    for (int ordinal = 0; name == CUDA_DEVICE && !uuid_of(uuid, ordinal); ordinal++)
        if (uuid[0] % 16 == gpu_of(handle)) return *value = ordinal, 1;
    return 0;
}

void *eglGetProcAddress(const char *name) {
    if (!strcmp(name, "eglQueryDevicesEXT")) return list;
    if (!strcmp(name, "eglQueryDeviceBinaryEXT") && !is("old")) return binary;
    if (!strcmp(name, "eglQueryDeviceAttribEXT") && !is("uuid")) return attribute;
    return NULL;
}
