/* A stand-in libcuda with the calls that device-check makes. It shows the device in CUDA_VISIBLE_DEVICES.
 *
 * CUDA_STUB_CONTEXTS  a file that gets a line, the device's name, for each context that is made.
 * CUDA_STUB_LIES      words of the form LIE@DEVICE, where LIE is one of:
 *                       refuse     cuInit answers CUDA_ERROR_SYSTEM_NOT_READY
 *                       crash      cuInit ends the process
 *                       stranger   the device has another UUID
 *                       twin       there are two devices
 *                       exclusive  the compute mode is exclusive
 *                       corrupt    three bytes come back changed
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, SYSTEM_NOT_READY = 802 };

static const char *visible;
static void *current;

static int lies(const char *lie) {
    char word[128];
    snprintf(word, sizeof word, "%s@%s", lie, getenv("CUDA_VISIBLE_DEVICES"));
    return getenv("CUDA_STUB_LIES") && strstr(getenv("CUDA_STUB_LIES"), word);
}

int cuGetErrorName(int code, const char **name) {
    *name = code == SYSTEM_NOT_READY ? "CUDA_ERROR_SYSTEM_NOT_READY" : NULL;
    return *name ? OK : INVALID_VALUE;
}

int cuInit(unsigned flags) {
    if (lies("crash")) raise(SIGKILL);
    if (lies("refuse")) return SYSTEM_NOT_READY;
    visible = getenv("CUDA_VISIBLE_DEVICES");
    return flags ? INVALID_VALUE : OK;
}

int cuDeviceGetCount(int *count) { *count = lies("twin") ? 2 : 1; return visible ? OK : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }

int cuDeviceGetUuid_v2(unsigned char uuid[16], int device) {
    const char *digits = visible + strlen("GPU-");
    for (int i = 0; i < 16; i++, digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", &uuid[i]);
    }
    if (device || lies("stranger")) uuid[15] = 0xff;
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = lies("exclusive") ? 3 : 0;
    return attribute == 20 && !device ? OK : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    FILE *contexts = fopen(getenv("CUDA_STUB_CONTEXTS"), "a");
    fprintf(contexts, "%s\n", visible);
    fclose(contexts);
    *context = &current;
    return device ? INVALID_VALUE : OK;
}

int cuCtxSetCurrent(void *context) { current = context; return context == &current ? OK : INVALID_CONTEXT; }
int cuMemAlloc_v2(char **address, size_t size) { *address = malloc(size); return current ? OK : INVALID_CONTEXT; }
int cuMemcpyHtoD_v2(char *device, const char *host, size_t size) { memcpy(device, host, size); return OK; }

int cuMemcpyDtoH_v2(char *host, const char *device, size_t size) {
    memcpy(host, device, size);
    if (lies("corrupt")) host[0] ^= 1, host[size / 2] ^= 1, host[size - 1] ^= 1;
    return OK;
}
