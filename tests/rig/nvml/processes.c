/* The lists of processes on a device. */
#include "call.h"
#include "mig.h"

#include <string.h>

static size_t entry_size(int version, micros t)
{
    if (version == 1) return sizeof(struct process_v1);
    bool wide = version == 3 && state_driver(t)->wide_v3;
    return sizeof(struct process) + (wide ? sizeof(u64) : 0);
}

static int list_processes(const struct call *c, int type, int version, u32 *count, char *out)
{
    u32 room = *count;
    size_t size = entry_size(version, c->now);
    *count = 0;
    EACH(r, PROC, c->now) {
        if (r->gpu != c->gpu->gpu || r->type != type) continue;
        if (c->self != c->gpu && r->slot != c->self->id) continue;
        struct { struct process p; u64 extra; } entry = {.p = {.pid = r->id}};
        double mib = signal_at(r, MEM, c->now);
        entry.p.memory = reading(c, mib ? mib_to_bytes(mib) : NO_VALUE);
        instance_ids(r, c->now, &entry.p.gi, &entry.p.ci);
        if (*count < room) memcpy(out + *count * size, &entry, size);
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : OK;
}

#define LIST(name, type, version) \
    API name(device d, u32 *count, void *out) \
    { \
        ENTER(d, ANY_DEVICE, count && (out || !*count)); \
        return list_processes(&c, type, version, count, out); \
    }
#define LISTS(name, type) LIST(name, type, 1) LIST(name##_v2, type, 2) LIST(name##_v3, type, 3)

LISTS(nvmlDeviceGetComputeRunningProcesses, COMPUTE)
LISTS(nvmlDeviceGetGraphicsRunningProcesses, GRAPHICS)
LISTS(nvmlDeviceGetMPSComputeRunningProcesses, MPS)
