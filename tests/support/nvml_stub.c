/* A stand-in libnvidia-ml.so.1 for testing device plugins without a GPU.
 *
 *   cc -O2 -shared -fPIC -pthread -Wl,-soname,libnvidia-ml.so.1 -Wl,-z,nodelete \
 *      -o libnvidia-ml.so.1 nvml_stub.c
 *
 * NVML_STUB_NODE    path of a node description (JSON; see nvml.py beside this file).
 *                   Without a readable one, nvmlInit answers DRIVER_NOT_LOADED.
 * NVML_STUB_EVENTS  optional path of an existing file. Append lines to cause events:
 *                     xid GPU CODE [GI CI]   a critical Xid on the GPU with that index
 *                     ecc1 GPU | ecc2 GPU    a single-bit or double-bit ECC event
 *                     lost GPU               calls on that GPU answer GPU_IS_LOST from now
 *                                            on; so does one wait of each set that holds it
 *                     back GPU               the lost GPU answers again
 *                     recovery GPU ACTION    sets the GPU's recovery action
 *                     advice GPU ACTION      the same, with the event that announces it
 *                     unavailable GPU [CODE] the event of a GPU that is gone or whose firmware is
 *                     process GPU PID        the one process on the GPU, or 0 for none
 *                     slow 0 MS              nvmlInit takes that long from now on
 *                     refuse 0 CODE          nvmlInit answers that from now on, or succeeds for 0
 *                     memory GPU CODE        asking for that GPU's memory answers that
 *                     revive GPU             the lost GPU answers again after the next nvmlInit
 *                     hang GPU               asking for that GPU's memory blocks for ever
 *                     cure GPU               ends the "errors" of its description: codes by function
 *                     destroy GPU INDEX      that MIG device of the GPU no longer exists
 *                     set GPU NAME NUMBER    changes one that the "vitals" of its description has
 *                     upgrade 0              nvmlInit answers LIB_RM_VERSION_MISMATCH from now on
 *                   Each nvmlInit appends "init", and the last nvmlShutdown appends "shutdown".
 *                   An event set sees only lines appended after it was created. The first
 *                   wait on a set appends "waiting", so a test can tell when to begin.
 *
 * The description's "device_node" is held open from nvmlInit to the last nvmlShutdown, or with
 * "leaks" for ever. A GPU with "lost_at_shutdown" is lost from then on.
 *
 * A GPU or MIG device with "gpm" has those GPM metrics, by id. nvmlGpmSampleAlloc appends "sample",
 * and nvmlGpmSampleFree "freed". Using a sample that is freed, or from before an nvmlShutdown, aborts.
 *
 * With -DDRIVER_470 it lacks the calls and events that came later.
 * The functions listed at the end answer NOT_SUPPORTED; any other name is not exported.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/inotify.h>
#include <time.h>
#include <unistd.h>

typedef unsigned int u32;
typedef unsigned long long u64;

enum { OK = 0, UNINITIALIZED = 1, BAD_ARG = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7,
       NO_DRIVER = 9, TIMEOUT = 10, LOST = 15, MISMATCH = 18, BAD_VERSION = 25, UNKNOWN = 999 };
enum { EV_ECC1 = 1, EV_ECC2 = 2, EV_XID = 8, EV_UNAVAILABLE = 0x4000, EV_ADVICE = 0x8000 };
#ifdef DRIVER_470
enum { EV_ALL = EV_ECC1 | EV_ECC2 | EV_XID };
#else
enum { EV_ALL = EV_ECC1 | EV_ECC2 | EV_XID | EV_UNAVAILABLE | EV_ADVICE };
#endif
enum { MAX_GPUS = 32, MAX_MIGS = 7, MAX_LINKS = 18, RESERVED_MIB = 256 };
#define NO_ID 0xFFFFFFFFu

/* ---- Just enough JSON (escapes in strings are skipped over, not decoded) ---- */

typedef struct json { char *key, *text; long long number; struct json *child, *next; } json;

static char *parse_string(char **p) {
    char *start = ++*p;
    while (**p && **p != '"') *p += (**p == '\\' && (*p)[1]) ? 2 : 1;
    if (**p) *(*p)++ = 0;
    return start;
}

static json *parse(char **p) {
    json *j = calloc(1, sizeof *j), **tail = &j->child;
    *p += strspn(*p, " \t\r\n:");
    if (**p == '{' || **p == '[') {
        int object = *(*p)++ == '{';
        while (*p += strspn(*p, " \t\r\n,"), **p && **p != '}' && **p != ']') {
            char *key = object ? parse_string(p) : NULL;
            *tail = parse(p);
            (*tail)->key = key;
            tail = &(*tail)->next;
        }
        if (**p) ++*p;
    } else if (**p == '"') {
        j->text = parse_string(p);
    } else {
        j->number = **p == 't' ? 1 : atoll(*p);
        *p += strcspn(*p, ",]}");
    }
    return j;
}

static json *get(json *j, const char *key) {
    for (j = j ? j->child : NULL; j; j = j->next)
        if (j->key && !strcmp(j->key, key)) return j;
    return NULL;
}
static json *at(json *j, u32 i) { for (j = j ? j->child : NULL; j && i; i--) j = j->next; return j; }
static long long value(json *j) { return j ? j->number : 0; }
static long long num(json *j, const char *key) { return value(get(j, key)); }
static const char *str(json *j, const char *key) { j = get(j, key); return j && j->text ? j->text : ""; }

/* ---- The node. A MIG device's handle also serves as its GPU and compute instance. ---- */

typedef struct dev { json *j, *profile; struct dev *parent; u32 index; _Atomic int lost, hung, recovery, cured, pid, memory_error, awaits_init; } dev;

static json *node;
static dev gpus[MAX_GPUS], migs[MAX_GPUS][MAX_MIGS];
static u32 gpu_count;
static _Atomic int users, shutdowns, upgraded, init_ms, init_error;
static int events_fd = -1, device_fd = -1;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static json *profile_where(const char *key, long long wanted) {
    for (json *p = at(get(node, "mig_profiles"), 0); p; p = p->next)
        if (num(p, key) == wanted) return p;
    return NULL;
}

static void load(void) {
    const char *path = getenv("NVML_STUB_NODE"), *events = getenv("NVML_STUB_EVENTS");
    FILE *f = path ? fopen(path, "r") : NULL;
    char *text = NULL;
    size_t size = 0;
    if (!f) return;
    if (getdelim(&text, &size, 0, f) > 0) node = parse(&text);
    fclose(f);
    for (json *g = at(get(node, "gpus"), 0); g && gpu_count < MAX_GPUS; g = g->next, gpu_count++) {
        gpus[gpu_count] = (dev){.j = g, .index = gpu_count};
        json *m = at(get(g, "mig"), 0);
        for (u32 i = 0; m && i < MAX_MIGS; m = m->next, i++)
            migs[gpu_count][i] = (dev){.j = m, .parent = &gpus[gpu_count], .index = i,
                                       .profile = profile_where("id", num(m, "profile_id"))};
    }
    if (events) events_fd = open(events, O_RDWR | O_APPEND | O_CLOEXEC);
}

static long long now_ms(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000LL + t.tv_nsec / 1000000;
}

/* Reads the complete line at *offset of the events file, if there is one. */
static int next_line(off_t *offset, char line[256]) {
    ssize_t n = events_fd < 0 ? 0 : pread(events_fd, line, 255, *offset);
    char *end = n > 0 ? memchr(line, '\n', n) : NULL;
    if (!end) return 0;
    *end = 0;
    *offset += end - line + 1;
    return 1;
}

static void note(const char *line) {
    if (events_fd >= 0 && write(events_fd, line, strlen(line)) < 0) abort();
}

static void notice_changes(void) {
    static off_t offset;
    char line[256], word[16], name[32];
    u32 i, action;
    pthread_mutex_lock(&lock);
    while (next_line(&offset, line)) {
        if (sscanf(line, "%15s %u %u", word, &i, &action) < 2 || i >= gpu_count) continue;
        if (sscanf(line, "set %u %31s %u", &i, name, &action) == 3) get(get(gpus[i].j, "vitals"), name)->number = action;
        if (!strcmp(word, "lost") || !strcmp(word, "back")) gpus[i].lost = word[0] == 'l';
        if (!strcmp(word, "destroy") && action < MAX_MIGS) migs[i][action].j = NULL;
        if (!strcmp(word, "cure")) gpus[i].cured = 1;
        if (!strcmp(word, "upgrade")) upgraded = 1;
        if (!strcmp(word, "hang")) gpus[i].hung = 1;
        if (!strcmp(word, "process")) gpus[i].pid = action;
        if (!strcmp(word, "memory")) gpus[i].memory_error = action;
        if (!strcmp(word, "revive")) gpus[i].awaits_init = 1;
        if (!strcmp(word, "slow")) init_ms = action;
        if (!strcmp(word, "refuse")) init_error = action;
        if (!strcmp(word, "recovery") || !strcmp(word, "advice")) gpus[i].recovery = action;
    }
    pthread_mutex_unlock(&lock);
}

static dev *gpu_of(dev *d) { return d->parent ? d->parent : d; }

static int check(dev *d, const char *function) {
    if (users <= 0) return UNINITIALIZED;
    int known = (d >= gpus && d < gpus + MAX_GPUS) || (d >= migs[0] && d < migs[0] + MAX_GPUS * MAX_MIGS);
    if (!known || !d->j) return BAD_ARG;
    notice_changes();
    return gpu_of(d)->lost ? LOST : d->cured ? OK : num(get(d->j, "errors"), function);
}

#define NEED(condition, error) do { if (!(condition)) return error; } while (0)
#define READY() NEED(users > 0, UNINITIALIZED)
#define ANY(d) do { int r_ = check(d, __func__); NEED(!r_, r_); } while (0)
#define GPU(d) do { ANY(d); NEED(!(d)->parent, BAD_ARG); } while (0)
#define MIG(d) do { ANY(d); NEED((d)->parent, NOT_SUPPORTED); } while (0)
#define MIG_ON(d) do { GPU(d); NEED(num((d)->j, "mig_enabled"), NOT_SUPPORTED); } while (0)
#define GIVE(out, v) do { NEED(out, BAD_ARG); *(out) = (v); return OK; } while (0)
#define ALIAS(name, target) extern __typeof(target) name __attribute__((alias(#target)))

static int give_text(char *out, u32 size, const char *text) {
    NEED(out, BAD_ARG);
    NEED(strlen(text) < size, TOO_SMALL);
    strcpy(out, text);
    return OK;
}

/* ---- System ---- */

int nvmlInit_v2(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    NEED(node, NO_DRIVER);
    notice_changes();
    NEED(!upgraded, MISMATCH);
    NEED(!init_error, init_error);
    usleep(init_ms * 1000);
    for (dev *d = gpus; d < gpus + gpu_count; d++)
        if (d->awaits_init) d->lost = d->awaits_init = 0;
    if (device_fd < 0) device_fd = open(str(node, "device_node"), O_RDWR | O_CLOEXEC);
    users++;
    note("init\n");
    return OK;
}
ALIAS(nvmlInit, nvmlInit_v2);
int nvmlInitWithFlags(u32 flags) { (void)flags; return nvmlInit_v2(); }

int nvmlShutdown(void) {
    READY();
    if (--users) return OK;
    if (device_fd >= 0 && !num(node, "leaks")) close(device_fd), device_fd = -1;
    for (dev *d = gpus; d < gpus + gpu_count; d++) d->lost |= num(d->j, "lost_at_shutdown");
    shutdowns++;
    note("shutdown\n");
    return OK;
}

const char *nvmlErrorString(int code) {
    switch (code) {
    case OK: return "Success";
    case UNINITIALIZED: return "Uninitialized";
    case BAD_ARG: return "Invalid Argument";
    case NOT_SUPPORTED: return "Not Supported";
    case NOT_FOUND: return "Not Found";
    case TOO_SMALL: return "Insufficient Size";
    case NO_DRIVER: return "Driver Not Loaded";
    case TIMEOUT: return "Timeout";
    case LOST: return "GPU is lost";
    case BAD_VERSION: return "Argument version mismatch";
    default: return "Unknown Error";
    }
}

int nvmlSystemGetDriverVersion(char *out, u32 n) { READY(); return give_text(out, n, str(node, "driver_version")); }
int nvmlSystemGetNVMLVersion(char *out, u32 n) { READY(); return give_text(out, n, str(node, "nvml_version")); }
int nvmlSystemGetCudaDriverVersion_v2(int *out) { READY(); GIVE(out, num(node, "cuda_version")); }
ALIAS(nvmlSystemGetCudaDriverVersion, nvmlSystemGetCudaDriverVersion_v2);

/* ---- Devices ---- */

int nvmlDeviceGetCount_v2(u32 *out) { READY(); GIVE(out, gpu_count); }
ALIAS(nvmlDeviceGetCount, nvmlDeviceGetCount_v2);

static int give_handle(dev **out, dev *d) { ANY(d); GIVE(out, d); }

int nvmlDeviceGetHandleByIndex_v2(u32 i, dev **out) {
    READY();
    NEED(i < gpu_count, BAD_ARG);
    return give_handle(out, &gpus[i]);
}
ALIAS(nvmlDeviceGetHandleByIndex, nvmlDeviceGetHandleByIndex_v2);

int nvmlDeviceGetHandleByUUID(const char *uuid, dev **out) {
    READY();
    NEED(uuid, BAD_ARG);
    for (u32 g = 0; g < gpu_count; g++) {
        if (!strcmp(uuid, str(gpus[g].j, "uuid"))) return give_handle(out, &gpus[g]);
        for (dev *m = migs[g]; m < migs[g] + MAX_MIGS && m->j; m++)
            if (!strcmp(uuid, str(m->j, "uuid"))) return give_handle(out, m);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *id, dev **out) {
    READY();
    NEED(id, BAD_ARG);
    for (u32 g = 0; g < gpu_count; g++) {
        const char *own = str(gpus[g].j, "bus_id");
        if (!strcasecmp(id, own) || (strlen(own) > 4 && !strcasecmp(id, own + 4))) return give_handle(out, &gpus[g]);
    }
    return NOT_FOUND;
}

int nvmlDeviceGetUUID(dev *d, char *out, u32 n) { ANY(d); return give_text(out, n, str(d->j, "uuid")); }

int nvmlDeviceGetName(dev *d, char *out, u32 n) {
    char name[192];
    ANY(d);
    snprintf(name, sizeof name, "%s%s%s", str(gpu_of(d)->j, "name"), d->parent ? " MIG " : "", str(d->profile, "name"));
    return give_text(out, n, name);
}

int nvmlDeviceGetVbiosVersion(dev *d, char *out, u32 n) { GPU(d); return give_text(out, n, str(d->j, "vbios")); }
int nvmlDeviceGetGspFirmwareVersion(dev *d, char *out) { GPU(d); return give_text(out, 0x40, str(d->j, "gsp")); }
int nvmlDeviceGetSerial(dev *d, char *out, u32 n) { GPU(d); return give_text(out, n, str(d->j, "serial")); }
int nvmlDeviceGetIndex(dev *d, u32 *out) { ANY(d); GIVE(out, d->index); }
int nvmlDeviceGetMinorNumber(dev *d, u32 *out) { GPU(d); GIVE(out, num(d->j, "minor")); }
int nvmlDeviceGetArchitecture(dev *d, u32 *out) { GPU(d); GIVE(out, num(d->j, "architecture")); }
int nvmlDeviceGetBrand(dev *d, u32 *out) { GPU(d); GIVE(out, num(d->j, "brand")); }
int nvmlDeviceGetComputeMode(dev *d, u32 *out) { GPU(d); GIVE(out, 0); }
int nvmlDeviceGetPersistenceMode(dev *d, u32 *out) { GPU(d); GIVE(out, 1); }

int nvmlDeviceGetNumaNodeId(dev *d, u32 *out) {
    GPU(d);
    NEED(num(d->j, "numa") >= 0, NOT_SUPPORTED);
    GIVE(out, num(d->j, "numa"));
}

int nvmlDeviceGetMemoryAffinity(dev *d, u32 words, unsigned long *set, u32 scope) {
    u32 numa;
    int r = nvmlDeviceGetNumaNodeId(d, &numa);
    (void)scope;
    NEED(!r, r);
    NEED(words && set && numa < 64, BAD_ARG);
    memset(set, 0, words * sizeof *set);
    GIVE(set, 1UL << numa);
}

int nvmlDeviceGetCudaComputeCapability(dev *d, int *major, int *minor) {
    GPU(d);
    NEED(major, BAD_ARG);
    *major = value(at(get(d->j, "compute_capability"), 0));
    GIVE(minor, value(at(get(d->j, "compute_capability"), 1)));
}

typedef struct { char short_id[16]; u32 domain, bus, device, device_id, subsystem_id; char id[32]; } pci_info;

static int give_pci(pci_info *out, dev *d) {
    pci_info p = {.device_id = num(d->j, "pci_device_id")};
    snprintf(p.id, sizeof p.id, "%s", str(d->j, "bus_id"));
    sscanf(p.id, "%x:%x:%x", &p.domain, &p.bus, &p.device);
    memcpy(p.short_id, p.id + 4, sizeof p.short_id - 1);
    GIVE(out, p);
}
int nvmlDeviceGetPciInfo_v3(dev *d, pci_info *out) { ANY(d); return give_pci(out, gpu_of(d)); }

typedef struct { u64 total, free, used; } memory_v1;
typedef struct { u32 version; u64 total, reserved, free, used; } memory_v2;

static u64 memory_of(dev *d) { return (u64)num(d->parent ? d->profile : d->j, "memory_mib") << 20; }
static u64 reserved_of(dev *d) { return d->parent ? 0 : (u64)RESERVED_MIB << 20; }

int nvmlDeviceGetMemoryInfo(dev *d, memory_v1 *out) {
    ANY(d);
    if (d->hung) note("hanging\n");
    while (d->hung) pause();
    NEED(!d->memory_error, d->memory_error);
    GIVE(out, ((memory_v1){memory_of(d), memory_of(d) - reserved_of(d), reserved_of(d)}));
}

int nvmlDeviceGetMemoryInfo_v2(dev *d, memory_v2 *out) {
    ANY(d);
    NEED(out, BAD_ARG);
    NEED(out->version >> 24 == 2, BAD_VERSION);
    GIVE(out, ((memory_v2){out->version, memory_of(d), reserved_of(d), memory_of(d) - reserved_of(d), num(d->j, "used_mib") << 20}));
}

typedef struct { u32 id, scope; long long time, latency; u32 type, status; u64 value; } field_value;

static json *vital(dev *d, const char *name) { return get(get(d->j, "vitals"), name); }

int nvmlDeviceGetFieldValues(dev *d, int count, field_value *out) {
    GPU(d);
    for (field_value *f = out; f < out + count; f++) {
        u32 links = f->scope == NO_ID ? MAX_LINKS : 1;
        json *celsius = f->id == 82 ? vital(d, "memory_celsius") : NULL;
        json *rate = vital(d, f->id == 138 ? "link_tx_kib_per_ms" : f->id == 139 ? "link_rx_kib_per_ms" : "");
        *f = (field_value){.id = f->id, .type = 1, .status = f->id == 230 ? OK : NOT_SUPPORTED, .value = d->recovery};
        /* The upper half of a 32-bit value is undefined. */
        if (celsius) f->status = OK, f->value = 0xBADULL << 32 | value(celsius);
        if (rate) f->status = OK, f->type = 3, f->value = (1ULL << 40) + links * value(rate) * now_ms();
    }
    return OK;
}

typedef struct { u32 pid; u64 memory; u32 gi, ci; } process_info;

int nvmlDeviceGetComputeRunningProcesses_v3(dev *d, u32 *count, process_info *out) {
    ANY(d);
    u32 room = *count, pid = gpu_of(d)->pid;
    *count = pid != 0;
    NEED(pid, OK);
    NEED(room, TOO_SMALL);
    GIVE(out, ((process_info){pid, 0, NO_ID, NO_ID}));
}

/* ---- Vitals and readings. One that the GPU's description lacks is not supported. ---- */

#define GIVE_VITAL(d, name, out) do { GPU(d); NEED(vital(d, name), NOT_SUPPORTED); GIVE(out, value(vital(d, name))); } while (0)
#define VITAL(function, type, name) int nvmlDevice##function(dev *d, type *out) { GIVE_VITAL(d, name, out); }

VITAL(GetCurrPcieLinkWidth, u32, "pcie_width")
VITAL(GetMaxPcieLinkWidth, u32, "max_pcie_width")
VITAL(GetPcieReplayCounter, u32, "pcie_replays")
VITAL(GetRetiredPagesPendingStatus, u32, "retirement_pending")
VITAL(GetPowerUsage, u32, "milliwatts")
VITAL(GetEnforcedPowerLimit, u32, "limit_milliwatts")
VITAL(GetCurrentClocksThrottleReasons, u64, "clock_reasons")
VITAL(GetTotalEnergyConsumption, u64, "millijoules")

int nvmlDeviceGetDecoderUtilization(dev *d, u32 *out, u32 *period) { *period = 167000; GIVE_VITAL(d, "decoder_use", out); }

int nvmlDeviceGetEncoderUtilization(dev *d, u32 *out, u32 *period) {
    GPU(d);
    if (value(vital(d, "encoder_stall"))) note("stalling\n");
    for (; value(vital(d, "encoder_stall")); usleep(1000)) notice_changes();
    *period = 167000;
    GIVE_VITAL(d, "encoder_use", out);
}

typedef struct { u32 code, state; char info[128], product[128]; u32 enabled, expiry[4]; } license;
typedef struct { int supported; u32 count; license features[3]; } licenses;

int nvmlDeviceGetGridLicensableFeatures_v4(dev *d, licenses *out) {
    GPU(d);
    json *state = vital(d, "licensed");
    GIVE(out, ((licenses){state != NULL, state ? 1 : 0, {{.code = 1, .state = value(state)}}}));
}

int nvmlDeviceGetTemperature(dev *d, u32 sensor, u32 *out) { NEED(sensor == 0, BAD_ARG); GIVE_VITAL(d, "celsius", out); }
int nvmlDeviceGetClockInfo(dev *d, u32 clock, u32 *out) { GIVE_VITAL(d, clock == 1 ? "sm_mhz" : clock == 2 ? "memory_mhz" : "", out); }
int nvmlDeviceGetEccMode(dev *d, u32 *current, u32 *pending) { *pending = 0; GIVE_VITAL(d, "ecc", current); }

int nvmlDeviceGetTotalEccErrors(dev *d, u32 is_uncorrected, u32 is_aggregate, u64 *out) {
    GIVE_VITAL(d, is_aggregate ? "" : is_uncorrected ? "uncorrected" : "corrected", out);
}

int nvmlDeviceGetUtilizationRates(dev *d, u32 rates[2]) {
    GPU(d);
    rates[1] = value(vital(d, "memory_use"));
    GIVE_VITAL(d, "use", rates);
}

int nvmlDeviceGetRemappedRows(dev *d, u32 *correctable, u32 *uncorrectable, u32 *pending, u32 *failed) {
    GPU(d);
    if (value(vital(d, "rows_stall"))) note("stalling\n");
    for (; value(vital(d, "rows_stall")); usleep(1000)) notice_changes();
    *correctable = value(vital(d, "rows_correctable"));
    *uncorrectable = value(vital(d, "rows_uncorrectable"));
    *pending = value(vital(d, "remap_pending"));
    GIVE_VITAL(d, "remap_failed", failed);
}

int nvmlDeviceGetRetiredPages(dev *d, u32 cause, u32 *count, u64 *addresses) {
    GPU(d);
    json *pages = vital(d, cause ? "double_bit_pages" : "single_bit_pages");
    NEED(pages, NOT_SUPPORTED);
    u32 room = *count;
    NEED(room >= (*count = value(pages)), TOO_SMALL);
    if (*count) memset(addresses, 1, *count * sizeof *addresses);
    return OK;
}

#ifndef DRIVER_470
VITAL(GetCurrentClocksEventReasons, u64, "clock_reasons")

typedef struct { unsigned char cluster[16]; u32 status, clique; unsigned char state; } fabric;
typedef struct { u32 version; fabric f; u32 health; } fabric_v2;

static int give_fabric(dev *d, fabric *out) {
    NEED(vital(d, "fabric_state"), NOT_SUPPORTED);
    /* The UUID begins with a zero byte, at which text would end. */
    GIVE(out, ((fabric){{[15] = value(vital(d, "cluster"))}, value(vital(d, "fabric_status")), value(vital(d, "clique")),
                        value(vital(d, "fabric_state"))}));
}

int nvmlDeviceGetGpuFabricInfo(dev *d, fabric *out) { GPU(d); return give_fabric(d, out); }

int nvmlDeviceGetGpuFabricInfoV(dev *d, fabric_v2 *out) {
    GPU(d);
    NEED(out->version == (2 << 24 | sizeof *out), BAD_VERSION);
    out->health = value(vital(d, "fabric_health"));
    return give_fabric(d, &out->f);
}

typedef struct { u32 version; u64 counts[11]; u32 exceeded; } sram_status;

int nvmlDeviceGetSramEccErrorStatus(dev *d, sram_status *out) {
    NEED(out->version == (1 << 24 | sizeof *out), BAD_VERSION);
    GIVE_VITAL(d, "sram_exceeded", &out->exceeded);
}

int nvmlDeviceGetUnrepairableMemoryFlag_v1(dev *d, u32 version_and_flag[2]) {
    NEED(version_and_flag[0] == (1 << 24 | 8), BAD_VERSION);
    GIVE_VITAL(d, "unrepairable", version_and_flag + 1);
}

int nvmlDeviceGetAddressingMode(dev *d, u32 version_and_mode[2]) { GIVE_VITAL(d, "addressing", version_and_mode + 1); }
#endif

/* ---- Topology. A link to GPU -1 ends at an NVSwitch. ---- */

int nvmlDeviceGetTopologyCommonAncestor(dev *a, dev *b, u32 *out) {
    GPU(a);
    GPU(b);
    json *level = at(get(a->j, "pcie"), b->index);
    NEED(level, NOT_SUPPORTED);
    GIVE(out, value(level));
}

static int link_peer(dev *d, u32 link, dev **peer) {
    GPU(d);
    NEED(link < MAX_LINKS, BAD_ARG);
    json *j = at(get(d->j, "nvlinks"), link);
    NEED(j && value(j) < gpu_count, NOT_SUPPORTED);
    GIVE(peer, value(j) < 0 ? d : &gpus[value(j)]);
}
#define LINK(d, link) dev *peer; do { int r_ = link_peer(d, link, &peer); NEED(!r_, r_); } while (0)

int nvmlDeviceGetNvLinkState(dev *d, u32 link, u32 *out) {
    LINK(d, link);
    GIVE(out, !(num(get(d->j, "vitals"), "links_down_mask") >> link & 1));
}
int nvmlDeviceGetNvLinkRemoteDeviceType(dev *d, u32 link, u32 *out) { LINK(d, link); GIVE(out, peer == d ? 2 : 0); }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(dev *d, u32 link, pci_info *out) {
    LINK(d, link);
    if (num(d->j, "blank_link_ends")) GIVE(out, (pci_info){0});
    return give_pci(out, peer);
}

/* ---- MIG ---- */

int nvmlDeviceGetMigMode(dev *d, u32 *current, u32 *pending) {
    GPU(d);
    NEED(get(d->j, "mig_enabled"), NOT_SUPPORTED);
    NEED(current, BAD_ARG);
    GIVE(pending, *current = num(d->j, "mig_enabled"));
}

int nvmlDeviceGetMaxMigDeviceCount(dev *d, u32 *out) { GPU(d); GIVE(out, get(d->j, "mig_enabled") ? MAX_MIGS : 0); }
int nvmlDeviceIsMigDeviceHandle(dev *d, u32 *out) { ANY(d); GIVE(out, d->parent != NULL); }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(dev *d, dev **out) { MIG(d); GIVE(out, d->parent); }
int nvmlDeviceGetGpuInstanceId(dev *d, u32 *out) { MIG(d); GIVE(out, num(d->j, "gi")); }
int nvmlDeviceGetComputeInstanceId(dev *d, u32 *out) { MIG(d); GIVE(out, num(d->j, "ci")); }

int nvmlDeviceGetMigDeviceHandleByIndex(dev *d, u32 i, dev **out) {
    GPU(d);
    NEED(get(d->j, "mig_enabled"), NOT_SUPPORTED);
    NEED(i < MAX_MIGS, BAD_ARG);
    NEED(migs[d->index][i].j, NOT_FOUND);
    GIVE(out, &migs[d->index][i]);
}

typedef struct { u32 sms, copy, decoders, encoders, jpeg, ofa; } engines;

static engines engines_of(json *p) {
    return (engines){num(p, "sms"), num(p, "copy"), num(p, "decoders"), 0, num(p, "jpeg"), num(p, "ofa")};
}

typedef struct { engines e; u32 gi_slices, ci_slices; u64 memory_mib; } attributes;

int nvmlDeviceGetAttributes_v2(dev *d, attributes *out) {
    MIG(d);
    json *p = d->profile;
    GIVE(out, ((attributes){engines_of(p), num(p, "slices"), num(p, "slices"), num(p, "memory_mib")}));
}

typedef struct { u32 id, p2p, slices, count; engines e; u64 memory_mib; } gi_profile;
typedef struct { u32 version, id, p2p, slices, count; engines e; u64 memory_mib; char name[96]; } gi_profile_v2;

int nvmlDeviceGetGpuInstanceProfileInfo(dev *d, u32 index, gi_profile *out) {
    MIG_ON(d);
    json *p = profile_where("index", index);
    NEED(p, NOT_SUPPORTED);
    GIVE(out, ((gi_profile){num(p, "id"), 0, num(p, "slices"), num(p, "count"), engines_of(p), num(p, "memory_mib")}));
}

#ifndef DRIVER_470
int nvmlDeviceGetGpuInstanceProfileInfoV(dev *d, u32 index, gi_profile_v2 *out) {
    gi_profile p;
    int r = nvmlDeviceGetGpuInstanceProfileInfo(d, index, &p);
    NEED(!r, r);
    NEED(out, BAD_ARG);
    NEED(out->version >> 24 == 2, BAD_VERSION);
    *out = (gi_profile_v2){out->version, p.id, p.p2p, p.slices, p.count, p.e, p.memory_mib, ""};
    snprintf(out->name, sizeof out->name, "MIG %s", str(profile_where("index", index), "name"));
    return OK;
}
#endif

int nvmlDeviceGetGpuInstanceById(dev *d, u32 id, dev **out) {
    MIG_ON(d);
    for (dev *m = migs[d->index]; m < migs[d->index] + MAX_MIGS && m->j; m++)
        if (num(m->j, "gi") == id) GIVE(out, m);
    return NOT_FOUND;
}

int nvmlDeviceGetGpuInstances(dev *d, u32 profile_id, dev **out, u32 *count) {
    u32 n = 0;
    MIG_ON(d);
    NEED(out, BAD_ARG);
    for (dev *m = migs[d->index]; m < migs[d->index] + MAX_MIGS && m->j; m++)
        if (num(m->j, "profile_id") == profile_id) out[n++] = m;
    GIVE(count, n);
}

typedef struct { dev *device; u32 id, profile_id, start, size; } gi_info;

int nvmlGpuInstanceGetInfo(dev *gi, gi_info *out) {
    MIG(gi);
    GIVE(out, ((gi_info){gi->parent, num(gi->j, "gi"), num(gi->profile, "id"), num(gi->j, "start"), num(gi->profile, "size")}));
}

/* Slices of each compute instance profile, by profile number. Every GPU instance here
 * holds one compute instance that fills it. */
static const u32 ci_slices[] = {1, 2, 3, 4, 7};
enum { CI_PROFILES = sizeof ci_slices / sizeof *ci_slices };

static u32 ci_profile_of(dev *m) {
    u32 i = 0;
    while (i < CI_PROFILES - 1 && ci_slices[i] != num(m->profile, "slices")) i++;
    return i;
}

int nvmlGpuInstanceGetComputeInstanceById(dev *gi, u32 id, dev **out) {
    MIG(gi);
    NEED(num(gi->j, "ci") == id, NOT_FOUND);
    GIVE(out, gi);
}

int nvmlGpuInstanceGetComputeInstances(dev *gi, u32 profile_id, dev **out, u32 *count) {
    MIG(gi);
    NEED(out, BAD_ARG);
    if (profile_id == ci_profile_of(gi)) *out = gi;
    GIVE(count, profile_id == ci_profile_of(gi));
}

typedef struct { dev *device, *gi; u32 id, profile_id, start, size; } ci_info;

int nvmlComputeInstanceGetInfo_v2(dev *ci, ci_info *out) {
    MIG(ci);
    GIVE(out, ((ci_info){ci->parent, ci, num(ci->j, "ci"), ci_profile_of(ci), 0, num(ci->profile, "slices")}));
}

typedef struct { u32 id, slices, count; engines e; } ci_profile;
typedef struct { u32 version; ci_profile p; char name[96]; } ci_profile_v2;

int nvmlGpuInstanceGetComputeInstanceProfileInfo(dev *gi, u32 index, u32 engine_profile, ci_profile *out) {
    MIG(gi);
    u32 whole = num(gi->profile, "slices");
    NEED(engine_profile == 0, BAD_ARG);
    NEED(index < CI_PROFILES && ci_slices[index] <= whole, NOT_SUPPORTED);
    engines e = engines_of(gi->profile);
    e.sms = e.sms * ci_slices[index] / whole;
    GIVE(out, ((ci_profile){index, ci_slices[index], whole / ci_slices[index], e}));
}

int nvmlGpuInstanceGetComputeInstanceProfileInfoV(dev *gi, u32 index, u32 engine_profile, ci_profile_v2 *out) {
    NEED(out, BAD_ARG);
    NEED(out->version >> 24 == 2, BAD_VERSION);
    int r = nvmlGpuInstanceGetComputeInstanceProfileInfo(gi, index, engine_profile, &out->p);
    NEED(!r, r);
    if (index == ci_profile_of(gi)) snprintf(out->name, sizeof out->name, "MIG %s", str(gi->profile, "name"));
    else snprintf(out->name, sizeof out->name, "MIG %uc.%s", out->p.slices, str(gi->profile, "name"));
    return OK;
}

/* ---- GPM ---- */

#ifndef DRIVER_470
typedef struct { dev *of; long long taken_ms; int shutdowns, freed; } gpm_sample;
typedef struct { u32 id, status; double value; char *names[3]; } gpm_metric;
typedef struct { u32 version, count; gpm_sample *earlier, *later; gpm_metric metrics[]; } gpm_request;

static gpm_sample *live(gpm_sample *s) {
    if (!s || s->freed || s->shutdowns != shutdowns) abort();
    return s;
}

int nvmlGpmQueryDeviceSupport(dev *d, u32 version_and_flag[2]) {
    GPU(d);
    NEED(version_and_flag[0] == 1, BAD_VERSION);
    GIVE(version_and_flag + 1, get(d->j, "gpm") != NULL);
}

int nvmlGpmSampleAlloc(gpm_sample **out) {
    READY();
    gpm_sample *s = calloc(1, sizeof *s);
    s->shutdowns = shutdowns;
    note("sample\n");
    GIVE(out, s);
}

/* The memory is kept, so that a later use of it is noticed. */
int nvmlGpmSampleFree(gpm_sample *s) { live(s)->freed = 1; note("freed\n"); return OK; }

static int fill_sample(gpm_sample *s, dev *d) {
    NEED(get(d->j, "gpm"), NOT_SUPPORTED);
    live(s)->of = d;
    s->taken_ms = now_ms();
    return OK;
}

int nvmlGpmSampleGet(dev *d, gpm_sample *s) { GPU(d); return fill_sample(s, d); }

int nvmlGpmMigSampleGet(dev *d, u32 id, gpm_sample *s) {
    MIG_ON(d);
    for (dev *m = migs[d->index]; m < migs[d->index] + MAX_MIGS; m++)
        if (m->j && num(m->j, "gi") == id) return fill_sample(s, m);
    return BAD_ARG;
}

int nvmlGpmMetricsGet(gpm_request *r) {
    READY();
    NEED(r->version == 1, BAD_VERSION);
    dev *d = live(r->earlier)->of;
    NEED(d && d == live(r->later)->of && r->later->taken_ms - r->earlier->taken_ms > 100, BAD_ARG);
    for (gpm_metric *m = r->metrics; m < r->metrics + r->count; m++) {
        char id[16];
        snprintf(id, sizeof id, "%u", m->id);
        json *j = get(get(d->j, "gpm"), id);
        m->status = j ? OK : NOT_SUPPORTED;
        m->value = value(j);
    }
    return OK;
}
#endif

/* ---- Events ---- */

typedef struct { u64 wanted[MAX_GPUS]; off_t offset; int notify, announced; } event_set;
typedef struct { dev *device; u64 type, data; u32 gi, ci; } event;

int nvmlDeviceGetSupportedEventTypes(dev *d, u64 *out) { GPU(d); GIVE(out, EV_ALL); }

int nvmlEventSetCreate(event_set **out) {
    READY();
    NEED(out, BAD_ARG);
    event_set *s = calloc(1, sizeof *s);
    NEED(s, UNKNOWN);
    s->notify = -1;
    if (events_fd >= 0) {
        s->offset = lseek(events_fd, 0, SEEK_END);
        s->notify = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
        inotify_add_watch(s->notify, getenv("NVML_STUB_EVENTS"), IN_MODIFY);
    }
    GIVE(out, s);
}

int nvmlEventSetFree(event_set *s) {
    NEED(s, BAD_ARG);
    if (s->notify >= 0) close(s->notify);
    free(s);
    return OK;
}

int nvmlDeviceRegisterEvents(dev *d, u64 types, event_set *s) {
    NEED(s, BAD_ARG);
    if (check(d, __func__) == UNKNOWN) memset(s->wanted, 0, sizeof s->wanted); /* The set's state is undefined. */
    GPU(d);
    NEED(!(types & ~(u64)EV_ALL), NOT_SUPPORTED);
    s->wanted[d->index] |= types;
    return OK;
}

int nvmlEventSetWait_v2(event_set *s, event *out, u32 timeout_ms) {
    long long deadline = now_ms() + timeout_ms;
    READY();
    NEED(s && out, BAD_ARG);
    if (!s->announced && events_fd >= 0) s->announced = write(events_fd, "waiting\n", 8) > 0;
    for (;;) {
        char line[256], word[16];
        while (next_line(&s->offset, line)) {
            event e = {.gi = NO_ID, .ci = NO_ID};
            u32 i;
            if (sscanf(line, "%15s %u %llu %u %u", word, &i, &e.data, &e.gi, &e.ci) < 2 || i >= gpu_count) continue;
            if (!strcmp(word, "lost") && s->wanted[i]) return LOST;
            e.device = &gpus[i];
            e.type = !strcmp(word, "xid") ? EV_XID : !strcmp(word, "ecc1") ? EV_ECC1 : !strcmp(word, "ecc2") ? EV_ECC2 : 0;
            if (!strcmp(word, "unavailable")) e.type = EV_UNAVAILABLE;
            if (!strcmp(word, "advice")) e.type = EV_ADVICE, e.data = 0;
            if (e.type & s->wanted[i]) GIVE(out, e);
        }
        long long left = deadline - now_ms();
        NEED(left > 0, TIMEOUT);
        struct pollfd p = {s->notify, POLLIN, 0};
        if (poll(&p, 1, s->notify < 0 ? 2 : left > 60000 ? 60000 : (int)left) > 0)
            while (read(s->notify, line, sizeof line) > 0) {}
    }
}

/* ---- Features this stand-in does not have ---- */

#define NO(name) int nvmlDevice##name(void) { return NOT_SUPPORTED; }
NO(GetBAR1MemoryInfo) NO(GetBoardId) NO(GetBoardPartNumber) NO(GetC2cModeInfoV) NO(GetCpuAffinity)
NO(GetCpuAffinityWithinScope) NO(GetCurrPcieLinkGeneration) NO(GetDisplayActive)
NO(GetDisplayMode) NO(GetFanSpeed) NO(GetGpuInstancePossiblePlacements_v2)
NO(GetGpuInstanceProfileInfoByIdV) NO(GetGpuInstanceRemainingCapacity) NO(GetGraphicsRunningProcesses_v3)
NO(GetGspFirmwareMode) NO(GetHandleBySerial) NO(GetHandleByUUIDV) NO(GetInforomVersion)
NO(GetMPSComputeRunningProcesses_v3) NO(GetMaxClockInfo) NO(GetMaxPcieLinkGeneration) NO(GetMemoryBusWidth)
NO(GetMemoryErrorCounter) NO(GetModuleId) NO(GetMultiGpuBoard) NO(GetNumGpuCores) NO(GetNvLinkCapability)
NO(GetNvLinkErrorCounter) NO(GetNvLinkVersion) NO(GetP2PStatus) NO(GetPciInfoExt) NO(GetPcieThroughput)
NO(GetPerformanceState) NO(GetPlatformInfo) NO(GetPowerManagementLimit) NO(GetPowerState)
NO(GetTemperatureThreshold) NO(GetTemperatureV) NO(GetTopologyNearestGpus)
NO(GetVirtualizationMode) NO(OnSameBoard) NO(SetComputeMode) NO(SetMigMode)
NO(SetPersistenceMode)
