/* A stand-in libcuda with the calls that device-check and the built-in burn-in make. It shows the devices in
 * CUDA_VISIBLE_DEVICES. Each has 4 MiB, and its copies take their time on a clock of its own.
 *
 * CUDA_STUB_CONTEXTS  a file that gets a line, the device's name, for each context that is made.
 * CUDA_STUB_LIES      words of the form LIE@DEVICE. Without it, the macro LIES has them. LIE is one of:
 *                       refuse     cuInit answers CUDA_ERROR_SYSTEM_NOT_READY
 *                       crash      cuInit ends the process
 *                       stranger   the device has another UUID
 *                       twin       there are two devices
 *                       exclusive  the compute mode is exclusive
 *                       corrupt    three bytes come back changed
 *                       flip       one bit in the middle of its memory is stuck at 1
 *                       alias      two allocations share their cells
 *                       slow       its link to the host has a quarter of the speed
 *                       hang       a copy within it never returns
 *                       ecc        a copy within it answers CUDA_ERROR_ECC_UNCORRECTABLE
 *                       busy       another process has most of its memory
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifndef LIES
#define LIES ""
#endif

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201 };
enum { ECC_UNCORRECTABLE = 214, SYSTEM_NOT_READY = 802 };
enum { INTEGRATED = 18, COMPUTE_MODE = 20, MEMORY = 4 << 20, STUCK_BYTE = MEMORY / 2 + 5 };

static struct device { char *name, memory[MEMORY]; size_t used; int reaches_its_peer; } devices[2], *current;
static int count;
static double now;

static int lies(const struct device *device, const char *lie) {
    char word[128];
    snprintf(word, sizeof word, "%s@%s", lie, device->name);
    return strstr(getenv("CUDA_STUB_LIES") ? getenv("CUDA_STUB_LIES") : LIES, word) != NULL;
}

/* Follows each write to the current device, or read from it. */
static int took(size_t size, double gigabytes_per_second) {
    now += size / gigabytes_per_second / 1e9;
    if (lies(current, "flip")) current->memory[STUCK_BYTE] |= 4;
    return OK;
}

static double host_rate(void) { return lies(current, "slow") ? 6 : 24; }

int cuGetErrorName(int code, const char **name) {
    *name = code == SYSTEM_NOT_READY ? "CUDA_ERROR_SYSTEM_NOT_READY"
          : code == ECC_UNCORRECTABLE ? "CUDA_ERROR_ECC_UNCORRECTABLE" : NULL;
    return *name ? OK : INVALID_VALUE;
}

int cuInit(unsigned flags) {
    char *names = strdup(getenv("CUDA_VISIBLE_DEVICES"));
    while (names && count < 2) devices[count++].name = strsep(&names, ",");
    if (lies(devices, "crash")) raise(SIGKILL);
    if (lies(devices, "refuse")) return SYSTEM_NOT_READY;
    if (lies(devices, "twin")) devices[count++].name = "GPU-ffffffff-ffff-ffff-ffff-ffffffffffff";
    return flags ? INVALID_VALUE : OK;
}

int cuDeviceGetCount(int *answer) { *answer = count; return count ? OK : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }

int cuDeviceGetUuid_v2(unsigned char uuid[16], int device) {
    const char *digits = devices[device].name + strlen("GPU-");
    for (int i = 0; i < 16; i++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", &uuid[i]);
    }
    if (lies(&devices[device], "stranger")) uuid[15] = 0xff;
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == COMPUTE_MODE && lies(&devices[device], "exclusive") ? 3 : 0;
    return attribute == COMPUTE_MODE || attribute == INTEGRATED ? OK : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (getenv("CUDA_STUB_CONTEXTS")) {
        FILE *contexts = fopen(getenv("CUDA_STUB_CONTEXTS"), "a");
        fprintf(contexts, "%s\n", devices[device].name);
        fclose(contexts);
    }
    *context = &devices[device];
    return OK;
}

int cuCtxSetCurrent(void *context) {
    current = context;
    return current == devices || current == devices + 1 ? OK : INVALID_CONTEXT;
}

int cuCtxEnablePeerAccess(void *peer, unsigned flags) {
    current->reaches_its_peer = 1;
    return peer == current || flags ? INVALID_VALUE : OK;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *total = MEMORY;
    *free = lies(current, "busy") ? MEMORY / 8 : MEMORY - current->used;
    return OK;
}

int cuMemAlloc_v2(char **address, size_t size) {
    if (!current) return INVALID_CONTEXT;
    if (current->used + size > MEMORY) return OUT_OF_MEMORY;
    *address = current->memory + (current->used == 3 * size && lies(current, "alias") ? size : current->used);
    current->used += size;
    return OK;
}

int cuMemHostAlloc(void **address, size_t size, unsigned flags) { *address = malloc(size); return flags ? INVALID_VALUE : OK; }

int cuMemsetD32_v2(uint32_t *address, uint32_t word, size_t words) {
    for (size_t i = 0; i < words; i++) address[i] = word;
    return took(4 * words, 1400);
}

int cuMemcpyHtoD_v2(char *device, const char *host, size_t size) {
    memcpy(device, host, size);
    return took(size, host_rate());
}

int cuMemcpyDtoH_v2(char *host, const char *device, size_t size) {
    memcpy(host, device, size);
    if (lies(current, "corrupt")) host[0] ^= 1, host[size / 2] ^= 1, host[size - 1] ^= 1;
    return took(size, host_rate());
}

int cuMemcpyDtoD_v2(char *target, const char *source, size_t size) {
    while (lies(current, "hang")) pause();
    if (lies(current, "ecc")) return ECC_UNCORRECTABLE;
    memmove(target, source, size);
    return took(size, 700);
}

int cuMemcpyPeer(char *target, void *its_context, const char *source, void *context, size_t size) {
    if (context != current || its_context == current) return INVALID_CONTEXT;
    memcpy(target, source, size);
    return took(size, current->reaches_its_peer ? 250 : 12);
}

int cuEventCreate(double **event, unsigned flags) { *event = malloc(sizeof now); return flags ? INVALID_VALUE : OK; }
int cuEventRecord(double *event, void *stream) { *event = now; return stream ? INVALID_VALUE : OK; }
int cuEventSynchronize(double *event) { return event ? OK : INVALID_VALUE; }
int cuEventElapsedTime(float *milliseconds, double *start, double *end) { *milliseconds = (*end - *start) * 1000; return OK; }
