/* A stand-in for libcuda and NVML that reports 8 GPUs and, like the real driver, refuses to start in a child
 * forked after it had started. GPU k is the k-th on the bus, and its UUID is 32 times the digit k.
 *
 * SIM_MACHINE=mixed makes GPU 5 a faster model, which CUDA then numbers first and NVML does not.
 * SIM_MACHINE=mig splits GPU 0 into two MIG instances.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GPUS = 8, MIG = 10, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101 };
static const unsigned long long GIB = 1ULL << 30;
static pid_t started_in;
static int seen[GPUS], seen_count;

static int machine_is(const char *kind) {
    const char *machine = getenv("SIM_MACHINE");
    return machine && !strcmp(machine, kind);
}

static void uuid_of(int gpu, char *out) {
    sprintf(out, "%s-xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx", gpu >= MIG ? "MIG" : "GPU");
    for (; *out; out++)
        if (*out == 'x') *out = "0123456789abcdef"[gpu];
}

static const char *name_of(int gpu) { return machine_is("mixed") && gpu == 5 ? "Sim Fast" : "Sim GPU"; }

static int by_cuda_number(int number) {
    const char *order = getenv("CUDA_DEVICE_ORDER");
    if (!machine_is("mixed") || (order && !strcmp(order, "PCI_BUS_ID")) || number > 5) return number;
    return number ? number - 1 : 5;
}

static int named_by(const char *entry) {
    char uuid[64];
    if (*entry >= '0' && *entry <= '9') return atoi(entry) < GPUS ? by_cuda_number(atoi(entry)) : -1;
    for (int gpu = 0; gpu < MIG + 2; gpu++) {
        uuid_of(gpu, uuid);
        if (!strncmp(uuid, entry, strlen(entry))) return gpu;
    }
    return -1;
}

static int status(void) { return started_in == getpid() ? 0 : NOT_INITIALIZED; }

int cuInit(unsigned flags) {
    if (started_in) return status();
    started_in = getpid();
    const char *setting = getenv("CUDA_VISIBLE_DEVICES");
    char *entries = strdup(setting ? setting : "0,1,2,3,4,5,6,7");
    for (char *entry = strtok(entries, ", "); entry && named_by(entry) >= 0; entry = strtok(NULL, ", "))
        seen[seen_count++] = named_by(entry);
    return seen_count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *count) { *count = seen_count; return status(); }

int cuDeviceGetUuid(char *uuid, int device) {
    if (status() || device >= seen_count) return status() ? status() : INVALID_DEVICE;
    memset(uuid, seen[device] * 0x11, 16);
    return 0;
}

int cuDeviceGetName(char *name, int size, int device) { strcpy(name, name_of(seen[device])); return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 16 * GIB; return 0; }

/* An NVML handle is the GPU's number plus one. NVML lists them in reverse, as it may. */
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { *handle = GPUS - index; return 0; }
int nvmlDeviceGetName(long handle, char *name, unsigned size) { strcpy(name, name_of(handle - 1)); return 0; }
int nvmlDeviceGetUUID(long handle, char *uuid, unsigned size) { uuid_of(handle - 1, uuid); return 0; }
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return 0; }

int nvmlDeviceGetPciInfo_v3(long handle, char *info) {
    sprintf(info + 36, "00000000:%02lX:00.0", handle); /* busId follows 16 characters and five ints */
    return 0;
}

int nvmlDeviceGetMemoryInfo(long handle, unsigned long long *memory) {
    memory[0] = 16 * GIB;
    memory[2] = (handle - 1) * GIB;
    memory[1] = memory[0] - memory[2];
    return 0;
}

int nvmlDeviceGetMigMode(long handle, unsigned *current, unsigned *pending) {
    *current = *pending = machine_is("mig") && handle == 1;
    return 0;
}

int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned index, long *instance) {
    *instance = MIG + index + 1;
    return index < 2 ? 0 : 6; /* not found */
}
