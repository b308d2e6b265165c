/* GPM: a sample is a copy of the counters, and a metric is the rate between two samples. */
#include "call.h"
#include "mig.h"

#include <math.h>
#include <stdlib.h>

#define COUNTER_STEP (SECOND / 10)

struct gpm_sample { micros time; device source; double scale, totals[SIGNALS]; };

static bool has_gpm(const struct record *gpu) { return gpu->gpm && gpu->arch >= HOPPER; }

static int take_sample(const struct call *c, const struct record *r, struct gpm_sample *out)
{
    if (!has_gpm(c->gpu)) return NOT_SUPPORTED;
    out->time = last_tick(c->now, COUNTER_STEP);
    out->scale = c->gpu->gpm_scale / 100;
    out->source = handle_for(r->gpu, r->kind == MIG ? r->id : NO_SLOT);
    for (enum signal s = GPM_GRAPHICS; s <= PCIE_RX; s++) out->totals[s] = signal_total(r, s, out->time);
    return OK;
}

API nvmlGpmQueryDeviceSupport(device d, struct gpm_support *out)
{
    ENTER_ALONE(d, ANY_DEVICE, out);
    if (out->version != 1) return STRUCT_VERSION_MISMATCH;
    out->supported = has_gpm(c.gpu);
    return OK;
}

API nvmlGpmSampleAlloc(struct gpm_sample **out)
{
    ENTER(NULL, NO_DEVICE, out);
    return (*out = calloc(1, sizeof **out)) ? OK : UNKNOWN;
}

API nvmlGpmSampleFree(struct gpm_sample *sample)
{
    free(sample);
    return sample ? OK : INVALID_ARGUMENT;
}

API nvmlGpmSampleGet(device d, struct gpm_sample *out)
{
    ENTER_ALONE(d, ANY_DEVICE, out);
    return take_sample(&c, hardware(&c), out);
}

API nvmlGpmMigSampleGet(device d, u32 gi, struct gpm_sample *out)
{
    ENTER_ALONE(d, WHOLE_GPU, out);
    const struct record *instance = gpu_instance(d->gpu, gi, c.now);
    return instance ? take_sample(&c, instance, out) : INVALID_ARGUMENT;
}

API nvmlGpmMetricsGet(struct gpm_request *request)
{
    static const enum signal signals[] = {
        [1] = GPM_GRAPHICS, [2] = GPM_SM, [3] = GPM_OCCUPANCY, [5] = GPM_TENSOR, [10] = GPM_DRAM,
        [20] = PCIE_TX, [21] = PCIE_RX, [60] = NVLINK_RX, [61] = NVLINK_TX,
    };
    const struct gpm_sample *a = request ? request->first : NULL, *b = request ? request->second : NULL;

    /* The call takes no device, but the faults of the sampled GPU apply to it. */
    ENTER_ALONE(b ? b->source : NULL, NO_DEVICE, a && b);
    if (request->version != 1) return STRUCT_VERSION_MISMATCH;
    if (!a->source || a->source != b->source) return INVALID_ARGUMENT;

    for (struct gpm_metric *m = request->metrics; m < request->metrics + request->count; m++) {
        enum signal s = m->id < COUNT(signals) ? signals[m->id] : UTIL;
        *m = (struct gpm_metric){.id = m->id, .status = s >= GPM_GRAPHICS ? OK : NOT_SUPPORTED};
        if (m->status) continue;
        double mean = b->time > a->time ? (b->totals[s] - a->totals[s]) * SECOND / (b->time - a->time) : NAN;
        m->value = c.forced.set ? (int64_t)c.forced.value : mean * b->scale;
    }
    return OK;
}
