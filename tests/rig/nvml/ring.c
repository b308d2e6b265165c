/* Utilization as the driver samples it: the ring, the instant gauge, and each process's share. */
#include "call.h"

#define POWER_SAMPLE_PERIOD (SECOND / 50)
#define POWER_RING 120

/* The driver looks at the GPU at each tick. Ticks are numbered from Unix time 0. */
typedef int64_t tick;
#define NO_TICK 0

struct ring {
    const struct record *gpu;
    micros period;
    double jitter; /* as a fraction of the period */
    u32 length;
    bool can_freeze, can_sleep;
};

static struct ring utilization_ring(const struct call *c)
{
    return (struct ring){
        .gpu = c->gpu, .period = c->gpu->sample_ms * MILLISECOND, .length = c->gpu->ring,
        .jitter = state_quirk(c->gpu, RING_JITTER, c->now) / 100, .can_freeze = true, .can_sleep = true,
    };
}

/* A number from 0 up to 1 that looks random, and is the same in every process. */
static double scatter(u64 seed)
{
    for (int round = 0; round < 3; round++) seed = (seed ^ seed >> 31) * 0x9e3779b97f4a7c15;
    return (seed >> 40) / (double)(1 << 24);
}

/* A tick is late by less than one period, so ticks keep their order and their mean spacing. */
static micros tick_time(const struct ring *ring, tick n)
{
    return n * ring->period + (micros)(ring->period * ring->jitter * scatter(n * MAX_GPUS + ring->gpu->gpu));
}

static tick tick_by(const struct ring *ring, micros t)
{
    tick n = t / ring->period;
    return tick_time(ring, n) <= t ? n : n - 1;
}

static double tick_mean(const struct ring *ring, enum signal s, tick n)
{
    return signal_mean(ring->gpu, s, tick_time(ring, n - 1), tick_time(ring, n));
}

/* The newest tick up to `n` that left a sample. A frozen or idle stretch is passed in one step. */
static tick last_sampled(const struct ring *ring, tick n)
{
    for (;;) {
        micros t = tick_time(ring, n);
        const struct record *then = t >= ring->gpu->since ? record_at(ring->gpu, t) : NULL;
        if (!then) return NO_TICK;
        if (ring->can_freeze && then->ring_frozen) {
            n = tick_by(ring, then->from - 1);
        } else if (ring->can_sleep && !state_quirk(then, IDLE_SAMPLES, t) && !tick_mean(ring, UTIL, n)) {
            tick after_work = tick_by(ring, signal_last_active(then, UTIL, t)) + 1;
            n = after_work < n ? after_work : n - 1;
        } else {
            return n;
        }
    }
}

/* What the GPU's own timer read at a tick. It was set at boot, and has drifted since. */
static u64 timestamp(const struct ring *ring, tick n)
{
    micros t = tick_time(ring, n), uptime = t - time_of_boot();
    const struct record *then = record_at(ring->gpu, t) ?: ring->gpu;
    micros error = state_quirk(then, RING_AHEAD_MS, t) * MILLISECOND
        + state_quirk(then, RING_DRIFT, t) * SECOND * uptime / DAY;
    micros stamp = (then->ring_from_boot ? uptime : t) + error;
    return stamp > 0 ? stamp : 0;
}

static u32 sample_value(const struct ring *ring, enum signal s, tick n)
{
    if (s == POWER) return rounded(1000 * tick_mean(ring, s, n));
    micros t = tick_time(ring, n);
    const struct record *then = record_at(ring->gpu, t);
    return rounded((then->ring_instants ? signal_at(then, s, t) : tick_mean(ring, s, n)) * then->ring_scale / 100);
}

API nvmlDeviceGetSamples(device d, u32 what, u64 after, u32 *type, u32 *count, struct sample *out)
{
    static const enum signal signals[] = {POWER, UTIL, MEM_UTIL};
    ENTER(d, what == 0 ? WHOLE_GPU : UNSPLIT_GPU, type && count && (!out || *count));
    if (what >= COUNT(signals)) return NOT_SUPPORTED;
    struct ring ring = utilization_ring(&c);
    if (signals[what] == POWER) ring = (struct ring){c.gpu, .period = POWER_SAMPLE_PERIOD, .length = POWER_RING};
    *type = VALUE_U32;
    if (!out) return *count = ring.length, OK;

    /* A ring that has stopped keeps its samples, however old they are. */
    tick ticks[ring.length];
    u32 held = 0, filled = 0;
    for (tick n = tick_by(&ring, c.now); held < ring.length && (n = last_sampled(&ring, n)); n--) ticks[held++] = n;
    while (held-- && filled < *count) {
        struct sample sample = {timestamp(&ring, ticks[held]), {.wide = 0}};
        sample.value.narrow = reading(&c, sample_value(&ring, signals[what], ticks[held]));
        if (sample.time_us > after) out[filled++] = sample;
    }
    *count = filled;
    return filled ? OK : NOT_FOUND;
}

API nvmlDeviceGetUtilizationRates(device d, struct utilization *out)
{
    ENTER(d, UNSPLIT_GPU, out);
    struct ring ring = utilization_ring(&c);
    tick n = tick_by(&ring, c.now);
    out->gpu = reading(&c, rounded(tick_mean(&ring, UTIL, n) * c.gpu->gauge_scale / 100));
    out->memory = reading(&c, rounded(tick_mean(&ring, MEM_UTIL, n) * c.gpu->gauge_scale / 100));
    return OK;
}

API nvmlDeviceGetProcessUtilization(device d, struct process_sample *out, u32 *count, u64 after)
{
    ENTER(d, UNSPLIT_GPU, count);
    if (!out) return *count = c.gpu->ring, INSUFFICIENT_SIZE;

    /* A process's `util` is not added to the GPU's, so it counts even where the GPU looks idle. */
    struct ring ring = utilization_ring(&c);
    ring.can_sleep = false;
    tick newest = last_sampled(&ring, tick_by(&ring, c.now)), seen = newest;
    if (newest == NO_TICK) return NOT_FOUND;
    while (newest - seen < ring.length && timestamp(&ring, seen) > after) seen--;
    if (seen == newest) return NOT_FOUND;

    micros from = tick_time(&ring, seen), until = tick_time(&ring, newest);
    u32 filled = 0;
    EACH_EVER(r, PROC) {
        if (r->gpu != d->gpu || r->until <= from) continue;
        u32 sm = rounded(signal_mean(r, UTIL, from, until)), memory = rounded(signal_mean(r, MEM_UTIL, from, until));
        if (!sm && !memory) continue;
        if (filled == *count) return INSUFFICIENT_SIZE;
        out[filled++] = (struct process_sample){
            .pid = r->id, .time_us = timestamp(&ring, newest), .sm = reading(&c, sm), .memory = reading(&c, memory),
        };
    }
    if (!filled) return NOT_FOUND;
    *count = filled;
    return OK;
}

API nvmlDeviceGetEncoderUtilization(device d, u32 *percent, u32 *period_us)
{
    ENTER(d, UNSPLIT_GPU, percent && period_us);
    *percent = 0, *period_us = c.gpu->sample_ms * MILLISECOND;
    return OK;
}
ALIAS(nvmlDeviceGetDecoderUtilization, nvmlDeviceGetEncoderUtilization);
