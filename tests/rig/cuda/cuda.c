/* A stand-in for the CUDA driver. It runs no kernel: a launch adds the kernel's load to the
 * timeline of the NVML stand-in. It serves one thread and one context. See README.md. */
#define _GNU_SOURCE
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#define API __attribute__((visibility("default"))) int
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    INVALID_PTX = 218,
    NOT_FOUND = 500,
};
enum { MAX_GPUS = 32, UUID_ROOM = 96, MULTIPROCESSORS = 132, ATTRIBUTE_MULTIPROCESSOR_COUNT = 16 };

typedef int64_t micros;
#define SECOND ((micros)1000000)
/* A real GPU's timer is not the host's clock, so a client must not take it for that. */
#define TIMER_AHEAD (1234 * SECOND)

int nvmlInit_v2(void);
int nvmlShutdown(void);
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device);
int nvmlDeviceGetUUID(void *device, char *uuid, unsigned room);

/* What the NVML stand-in shows while a kernel fills the GPU. A smaller grid shows less. */
static const struct kernel { const char *name; int watts_above_idle, tensor_percent; } kernels[] = {
    {"spin", 100, 0}, {"full", 280, 0}, {"tensor", 400, 60},
};
enum { IDLE_WATTS = 70, CONTEXT_MIB = 500 };

static struct gpu { int number; char uuid[UUID_ROOM]; } visible[MAX_GPUS];
static int visible_count;
static const struct gpu *retained, *current;
static micros busy_until;

/* ---- The timeline ---- */

static micros time_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return now.tv_sec * SECOND + now.tv_nsec / 1000;
}

struct timeline { FILE *file; micros free_from; };

/* Locks the timeline. Its times must not go back, so a kernel waits for those of other processes. */
static struct timeline open_timeline(void)
{
    static char write_buffer[4096];
    struct timeline timeline = {fopen(getenv("NVML_STANDIN_STATE"), "a+e"), 0};
    if (!timeline.file) abort();
    /* With a full buffer the lines go out in one write, and no reader sees half of them. */
    setvbuf(timeline.file, write_buffer, _IOFBF, sizeof write_buffer);
    while (flock(fileno(timeline.file), LOCK_EX) && errno == EINTR) {}

    char line[1024];
    double seconds = 0;
    while (fgets(line, sizeof line, timeline.file))
        if (!strncmp(line, "at ", 3)) seconds = strtod(line + 3, NULL) + (line[3] == '+' ? seconds : 0);
    micros last = seconds * SECOND + 2, now = time_now();
    timeline.free_from = last > now ? last : now;
    return timeline;
}

static void write_time(FILE *file, micros t)
{
    fprintf(file, "at %" PRId64 ".%06" PRId64 "\n", t / SECOND, t % SECOND);
}

static void write_load(FILE *file, int util, double sm, double tensor, double watts)
{
    fprintf(file, "gpu %d util=%d graphics=%d sm=%.2f tensor=%.2f power=%.1f\nproc %d %d util=%d\n",
            current->number, util, util, sm, tensor, watts, current->number, getpid(), util);
}

static void write_presence(bool is_present)
{
    struct timeline timeline = open_timeline();
    write_time(timeline.file, timeline.free_from);
    if (is_present) fprintf(timeline.file, "proc %d %d mem=%d\n", retained->number, getpid(), CONTEXT_MIB);
    else fprintf(timeline.file, "end proc %d %d\n", retained->number, getpid());
    fclose(timeline.file);
}

/* ---- Devices ---- */

/* CUDA's order need not be NVML's. Here it is the reverse, which catches a client that mixes them. */
static int list_gpus(struct gpu *gpus)
{
    int count = 0;
    if (nvmlInit_v2()) return 0;
    for (int number = MAX_GPUS; number--;) {
        void *device;
        if (nvmlDeviceGetHandleByIndex_v2(number, &device)) continue;
        if (!nvmlDeviceGetUUID(device, gpus[count].uuid, UUID_ROOM)) gpus[count++].number = number;
    }
    nvmlShutdown();
    return count;
}

static const struct gpu *find_gpu(const struct gpu *gpus, int count, const char *name)
{
    for (int i = 0; i < count; i++) {
        char ordinal[16];
        snprintf(ordinal, sizeof ordinal, "%d", i);
        if (!strcmp(name, ordinal) || !strcmp(name, gpus[i].uuid)) return &gpus[i];
    }
    return NULL;
}

API cuInit(unsigned flags)
{
    if (flags) return INVALID_VALUE;
    struct gpu all[MAX_GPUS];
    int count = list_gpus(all);
    const char *wanted = getenv("CUDA_VISIBLE_DEVICES");
    visible_count = 0;
    if (!wanted) {
        memcpy(visible, all, count * sizeof *all);
        visible_count = count;
    }
    /* As in CUDA, the list ends at the first name that stands for no GPU. */
    for (char *rest = wanted ? strdupa(wanted) : NULL; rest && visible_count < MAX_GPUS;) {
        const struct gpu *gpu = find_gpu(all, count, strsep(&rest, ","));
        if (!gpu) break;
        visible[visible_count++] = *gpu;
    }
    return visible_count ? SUCCESS : NO_DEVICE;
}

static bool is_device(int device) { return 0 <= device && device < visible_count; }

API cuDeviceGetCount(int *count)
{
    *count = visible_count;
    return SUCCESS;
}

API cuDeviceGet(int *device, int ordinal)
{
    *device = ordinal;
    return is_device(ordinal) ? SUCCESS : INVALID_DEVICE;
}

API cuDeviceGetUuid(unsigned char *bytes, int device)
{
    if (!is_device(device)) return INVALID_DEVICE;
    const char *text = visible[device].uuid + strlen("GPU");
    for (int i = 0; i < 16; i++, text += 2) {
        text += *text == '-';
        if (sscanf(text, "%2hhx", &bytes[i]) != 1) return INVALID_VALUE;
    }
    return SUCCESS;
}

API cuDeviceGetAttribute(int *value, int attribute, int device)
{
    if (!is_device(device)) return INVALID_DEVICE;
    *value = MULTIPROCESSORS;
    return attribute == ATTRIBUTE_MULTIPROCESSOR_COUNT ? SUCCESS : INVALID_VALUE;
}

API cuGetErrorName(int status, const char **name)
{
    *name = status == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : NULL;
    return *name ? SUCCESS : INVALID_VALUE;
}

/* ---- The context and its memory ---- */

API cuDevicePrimaryCtxSetFlags_v2(int device, unsigned flags)
{
    (void)flags;
    return is_device(device) ? SUCCESS : INVALID_DEVICE;
}

API cuDevicePrimaryCtxRetain(const struct gpu **context, int device)
{
    if (!is_device(device) || retained) return INVALID_DEVICE;
    *context = retained = &visible[device];
    write_presence(true);
    return SUCCESS;
}

API cuDevicePrimaryCtxRelease_v2(int device)
{
    if (!is_device(device) || retained != &visible[device]) return INVALID_CONTEXT;
    write_presence(false);
    retained = current = NULL;
    return SUCCESS;
}

API cuCtxSetCurrent(const struct gpu *context)
{
    if (context != retained) return INVALID_CONTEXT;
    current = context;
    return SUCCESS;
}

API cuMemAlloc_v2(void **address, size_t size)
{
    if (!current) return INVALID_CONTEXT;
    return (*address = malloc(size)) ? SUCCESS : OUT_OF_MEMORY;
}

API cuMemcpyHtoD_v2(void *to, const void *from, size_t size)
{
    if (!current) return INVALID_CONTEXT;
    memcpy(to, from, size);
    return SUCCESS;
}

API cuMemcpyDtoH_v2(void *to, const void *from, size_t size) { return cuMemcpyHtoD_v2(to, from, size); }

/* ---- Kernels ---- */

API cuModuleLoadDataEx(char **module, const char *ptx, unsigned option_count, int *options, void **values)
{
    if (!current) return INVALID_CONTEXT;
    if (option_count && !(options && values)) return INVALID_VALUE;
    if (!strstr(ptx, ".version")) return INVALID_PTX;
    return (*module = strdup(ptx)) ? SUCCESS : OUT_OF_MEMORY;
}

API cuModuleGetFunction(const struct kernel **function, const char *module, const char *name)
{
    char entry[128];
    snprintf(entry, sizeof entry, ".entry %s(", name);
    for (size_t i = 0; i < COUNT(kernels); i++) {
        *function = &kernels[i];
        if (!strcmp(kernels[i].name, name) && strstr(module, entry)) return SUCCESS;
    }
    return NOT_FOUND;
}

static void crash_if_asked(const struct kernel *kernel)
{
    const char *name = getenv("CUDA_STANDIN_CRASH");
    if (!name || strcmp(name, kernel->name)) return;
    /* A real driver removes the context of a process that dies. SIGKILL leaves no core file. */
    write_presence(false);
    raise(SIGKILL);
}

/* Every kernel takes the address of its record, and the nanoseconds for which it runs. */
API cuLaunchKernel(const struct kernel *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                   unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                   void *stream, void **parameters, void **extra)
{
    if (!current) return INVALID_CONTEXT;
    unsigned blocks = grid_x * grid_y * grid_z, threads = block_x * block_y * block_z;
    if (!blocks || !threads || threads > 1024 || shared_bytes || stream || extra) return INVALID_VALUE;
    crash_if_asked(kernel);
    uint64_t *record = *(uint64_t **)parameters[0], nanoseconds = *(uint64_t *)parameters[1];
    double filled = blocks < MULTIPROCESSORS ? (double)blocks / MULTIPROCESSORS : 1;

    /* The end is written with the start, so the load is exact however late this process wakes. */
    struct timeline timeline = open_timeline();
    busy_until = timeline.free_from + nanoseconds / 1000 + 1;
    write_time(timeline.file, timeline.free_from);
    write_load(timeline.file, 100, 100 * filled, kernel->tensor_percent * filled,
               IDLE_WATTS + kernel->watts_above_idle * filled);
    write_time(timeline.file, busy_until);
    write_load(timeline.file, 0, 0, 0, IDLE_WATTS);
    fclose(timeline.file);

    record[0] = (timeline.free_from + TIMER_AHEAD) * 1000;
    record[1] = (busy_until + TIMER_AHEAD) * 1000;
    return SUCCESS;
}

API cuCtxSynchronize(void)
{
    if (!current) return INVALID_CONTEXT;
    for (micros left; (left = busy_until - time_now()) > 0;) usleep(left < SECOND ? left : SECOND / 2);
    return SUCCESS;
}
