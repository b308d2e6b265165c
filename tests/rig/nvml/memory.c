/* How much memory is in use, and its ECC errors. */
#include "call.h"
#include "mig.h"

/* A compute instance reports the memory of its whole GPU instance, its neighbours' included. */
static bool shares_memory(const struct call *c, int gpu, int slot)
{
    if (gpu != c->gpu->gpu) return false;
    const struct record *mig = state_find(MIG, gpu, slot, c->now);
    return c->self == c->gpu || (mig && mig->gi == c->self->gi);
}

static int read_memory(const struct call *c, struct memory_v2 *out)
{
    if (!hardware(c)->mem_total) return NOT_SUPPORTED;
    double used = c->self == c->gpu ? signal_at(c->gpu, MEM, c->now) : 0;
    EACH(r, MIG, c->now)
        if (shares_memory(c, r->gpu, r->id)) used += signal_at(r, MEM, c->now);
    EACH(r, PROC, c->now)
        if (shares_memory(c, r->gpu, r->slot)) used += signal_at(r, MEM, c->now);

    out->total = mib_to_bytes(hardware(c)->mem_total);
    out->reserved = mib_to_bytes(hardware(c)->mem_reserved);
    out->used = mib_to_bytes(used);
    out->free = out->total > out->reserved + out->used ? out->total - out->reserved - out->used : 0;
    return OK;
}

API nvmlDeviceGetMemoryInfo(device d, struct memory *out)
{
    ENTER(d, ANY_DEVICE, out);
    struct memory_v2 m;
    int status = read_memory(&c, &m);
    if (!status) *out = (struct memory){m.total, m.free, reading(&c, m.used + m.reserved)};
    return status;
}

API nvmlDeviceGetMemoryInfo_v2(device d, struct memory_v2 *out)
{
    ENTER(d, ANY_DEVICE, out);
    if (!driver_is_at_least(510, 0, c.now)) return FUNCTION_NOT_FOUND;
    if (out->version != STRUCT_VERSION(*out, 2)) return STRUCT_VERSION_MISMATCH;
    int status = read_memory(&c, out);
    if (!status) out->used = reading(&c, out->used);
    return status;
}

API nvmlDeviceGetBAR1MemoryInfo(device d, struct memory *out)
{
    ENTER(d, ANY_DEVICE, out);
    u64 size = mib_to_bytes(hardware(&c)->mem_total);
    *out = (struct memory){.total = size, .free = size};
    return size ? OK : NOT_SUPPORTED;
}

API nvmlDeviceGetTotalEccErrors(device d, u32 uncorrected, u32 lifetime, u64 *out)
{
    ENTER(d, WHOLE_GPU, out && uncorrected < 2 && lifetime < 2);
    *out = uncorrected ? c.gpu->ecc_uncorrected : c.gpu->ecc_corrected;
    return OK;
}

/* A MIG instance has only one count: uncorrected errors outside DRAM, since the driver loaded. */
API nvmlDeviceGetMemoryErrorCounter(device d, u32 uncorrected, u32 lifetime, u32 location, u64 *out)
{
    ENTER(d, ANY_DEVICE, out && uncorrected < 2 && lifetime < 2 && location < LOCATIONS);
    if (c.self != c.gpu) {
        if (!uncorrected || lifetime || location != LOCATION_SRAM) return NOT_SUPPORTED;
        return *out = c.self->ecc_uncorrected, OK;
    }
    if (!lifetime && in_mig_mode(c.gpu, c.now)) return NOT_SUPPORTED;
    if (location == LOCATION_SRAM) return *out = 0, OK;
    if (location != LOCATION_DRAM) return NOT_SUPPORTED;
    return *out = uncorrected ? c.gpu->ecc_uncorrected : c.gpu->ecc_corrected, OK;
}

API nvmlDeviceGetRemappedRows(device d, u32 *corrected, u32 *uncorrected, u32 *pending, u32 *failed)
{
    ENTER(d, UNSPLIT_GPU, corrected && uncorrected && pending && failed);
    if (c.gpu->arch < AMPERE) return NOT_SUPPORTED;
    *uncorrected = c.gpu->remapped;
    *corrected = 0, *pending = c.gpu->remap_pending, *failed = c.gpu->remap_failed;
    return OK;
}
