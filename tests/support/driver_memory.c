/* The simulated driver, with one word of memory for the doctor to fill and read.
 *
 * SIM_BUSY=k makes GPU k refuse a context, as one in exclusive mode does.
 */
#include "driver.c"

enum { UNAVAILABLE = 46 };
static unsigned word;

int cuDevicePrimaryCtxRetain(void **context, int device) {
    const char *busy = getenv("SIM_BUSY");
    return busy && atoi(busy) == seen[device] ? UNAVAILABLE : status();
}

int cuGetErrorName(int code, const char **name) {
    *name = code == UNAVAILABLE ? "CUDA_ERROR_DEVICE_UNAVAILABLE" : NULL;
    return 0;
}

int cuCtxSetCurrent(void *context) { return status(); }
int cuMemAlloc_v2(unsigned **address, size_t size) { *address = &word; return status(); }
int cuMemsetD32_v2(unsigned *address, unsigned value, size_t count) { *address = value; return status(); }
int cuMemcpyDtoH_v2(void *host, unsigned *address, size_t size) { memcpy(host, address, size); return status(); }
