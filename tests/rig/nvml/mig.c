/* The MIG layout of a GPU. */
#include "mig.h"

#include <stdlib.h>
#include <string.h>

bool in_mig_mode(const struct record *gpu, micros t)
{
    for (int slot = 0; slot < MAX_SLOTS; slot++)
        if (state_find(MIG, gpu->gpu, slot, t)) return true;
    return gpu->mig;
}

const struct record *gpu_instance(int gpu, int gi, micros t)
{
    for (int slot = 0; slot < MAX_SLOTS; slot++) {
        const struct record *r = state_find(MIG, gpu, slot, t);
        if (r && r->gi == gi) return r;
    }
    return NULL;
}

void instance_ids(const struct record *r, micros t, u32 *gi, u32 *ci)
{
    const struct record *mig = state_find(MIG, r->gpu, r->slot, t);
    *gi = mig ? (u32)mig->gi : NO_INSTANCE;
    *ci = mig ? (u32)mig->ci : NO_INSTANCE;
}

/* A profile reads "3g.40gb", or "1c.3g.40gb" where the GPU instance is split again. */
static const char *without_compute_part(const char *profile)
{
    const char *rest = profile + strspn(profile, "0123456789");
    return strncmp(rest, "c.", 2) ? profile : rest + 2;
}

struct shape shape_of(const struct call *c)
{
    const char *own = c->self->profile, *shared = without_compute_part(hardware(c)->profile);
    int named = atoi(without_compute_part(own) == own ? shared : own);
    return (struct shape){.gi_slices = atoi(shared), .ci_slices = c->self->ci_slices ?: named, .gi_profile = shared};
}

static bool can_split(const struct record *gpu) { return gpu->arch == AMPERE || gpu->arch >= HOPPER; }

API nvmlDeviceGetMigMode(device d, u32 *current, u32 *pending)
{
    ENTER(d, WHOLE_GPU, current && pending);
    if (!can_split(c.gpu)) return NOT_SUPPORTED;
    *current = *pending = in_mig_mode(c.gpu, c.now);
    return OK;
}

API nvmlDeviceGetMaxMigDeviceCount(device d, u32 *out)
{
    ENTER(d, WHOLE_GPU, out);
    *out = in_mig_mode(c.gpu, c.now) ? MAX_SLOTS : 0;
    return OK;
}

API nvmlDeviceGetMigDeviceHandleByIndex(device d, u32 slot, device *out)
{
    ENTER(d, WHOLE_GPU, out && slot < MAX_SLOTS);
    if (!in_mig_mode(c.gpu, c.now)) return NOT_SUPPORTED;
    if (!state_find(MIG, d->gpu, slot, c.now)) return NOT_FOUND;
    *out = handle_for(d->gpu, slot);
    return OK;
}

API nvmlDeviceIsMigDeviceHandle(device d, u32 *out)
{
    ENTER(d, ANY_DEVICE, out);
    *out = c.self != c.gpu;
    return OK;
}

API nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device d, device *out)
{
    ENTER(d, INSTANCE, out);
    *out = handle_for(d->gpu, NO_SLOT);
    return OK;
}

API nvmlDeviceGetGpuInstanceId(device d, u32 *out)
{
    ENTER(d, INSTANCE, out);
    *out = c.self->gi;
    return OK;
}

API nvmlDeviceGetComputeInstanceId(device d, u32 *out)
{
    ENTER(d, INSTANCE, out);
    *out = c.self->ci;
    return OK;
}

API nvmlDeviceGetAttributes_v2(device d, struct attributes *out)
{
    ENTER(d, INSTANCE, out);
    struct shape shape = shape_of(&c);
    *out = (struct attributes){
        .sms = 16 * shape.ci_slices, .gi_slices = shape.gi_slices, .ci_slices = shape.ci_slices,
        .memory_mib = hardware(&c)->mem_total,
    };
    return OK;
}
