/* Stores each thing's records in order of time, so that a long history costs a binary search. */
#define _GNU_SOURCE
#include "timeline.h"

#include <stdlib.h>

struct timeline timeline;

/* ---- Records ---- */

static struct thing *thing_of(const struct record *r) { return &timeline.things[r->kind].all[r->thing]; }
static struct record *last_record(const struct thing *thing) { return &thing->records[thing->count - 1]; }

static struct thing *find_thing(enum kind kind, int gpu, int id)
{
    for (size_t i = timeline.things[kind].count; i--;) {
        struct thing *thing = &timeline.things[kind].all[i];
        if (thing->gpu == gpu && thing->id == id) return thing;
    }
    return NULL;
}

/* The newest record that began by `t`, even if it has ended. */
static const struct record *latest(const struct thing *thing, micros t)
{
    size_t begun = 0;
    for (size_t end = thing->count; begun < end;) {
        size_t middle = (begun + end) / 2;
        if (thing->records[middle].from <= t) begun = middle + 1;
        else end = middle;
    }
    return begun ? &thing->records[begun - 1] : NULL;
}

static const struct record *live(const struct thing *thing, micros t)
{
    const struct record *r = thing ? latest(thing, t) : NULL;
    return r && t < r->until ? r : NULL;
}

const struct record *record_at(const struct record *r, micros t) { return live(thing_of(r), t); }
const struct record *state_find(enum kind kind, int gpu, int id, micros t)
{
    return live(find_thing(kind, gpu, id), t);
}

const struct record *state_next(const struct record *previous, enum kind kind, micros t)
{
    for (size_t i = previous ? previous->thing + 1 : 0; i < timeline.things[kind].count; i++) {
        const struct record *r = live(&timeline.things[kind].all[i], t);
        if (r) return r;
    }
    return NULL;
}

const struct record *state_next_ever(const struct record *previous, enum kind kind)
{
    size_t i = previous ? previous->thing + 1 : 0;
    return i < timeline.things[kind].count ? last_record(&timeline.things[kind].all[i]) : NULL;
}

const struct record *state_driver(micros t) { return state_next(NULL, DRIVER, t) ?: state_next_ever(NULL, DRIVER); }

/* ---- Signals ---- */

static bool is_high(const struct wave *w, micros t) { return !w->period || t % w->period < w->high_for; }

static micros time_high(const struct wave *w, micros t)
{
    if (!w->period) return t;
    micros into = t % w->period;
    return t / w->period * w->high_for + (into < w->high_for ? into : w->high_for);
}

static double total_within(const struct record *r, enum signal s, micros t)
{
    const struct wave *w = &r->waves[s];
    if (t > r->until) t = r->until;
    micros high = time_high(w, t) - time_high(w, r->from);
    return r->totals[s] + (w->high * high + w->low * (t - r->from - high)) / SECOND;
}

double signal_at(const struct record *r, enum signal s, micros t)
{
    if (!(r = record_at(r, t))) return 0;
    return is_high(&r->waves[s], t) ? r->waves[s].high : r->waves[s].low;
}

double signal_total(const struct record *r, enum signal s, micros t)
{
    const struct thing *thing = thing_of(r);
    r = latest(thing, t);
    return r ? total_within(r, s, t) : thing->records->totals[s];
}

double signal_mean(const struct record *r, enum signal s, micros from, micros until)
{
    return (signal_total(r, s, until) - signal_total(r, s, from)) * SECOND / (until - from);
}

micros signal_last_active(const struct record *r, enum signal s, micros t)
{
    if (!(r = record_at(r, t)) || signal_at(r, s, t)) return t;
    const struct wave *w = &r->waves[s];
    if (!w->high && !w->low) return r->from - 1;
    micros phase_start = t - t % w->period + (is_high(w, t) ? 0 : w->high_for);
    return (phase_start > r->from ? phase_start : r->from) - 1;
}

/* ---- Writing ---- */

/* Makes room for one more. An array doubles whenever its length is a power of two. */
static void *grown(void *array, size_t count, size_t size)
{
    if (count & (count - 1)) return array;
    if (!(array = reallocarray(array, count ? 2 * count : 1, size))) abort();
    return array;
}

/* With no thing, the record is the first of a new one. */
static struct record *append(struct thing *thing, struct record r)
{
    __auto_type things = &timeline.things[r.kind];
    if (!thing) {
        things->all = grown(things->all, things->count, sizeof *thing);
        thing = &things->all[things->count++];
        *thing = (struct thing){.gpu = r.gpu, .id = r.id};
    }
    r.thing = thing - things->all;
    thing->records = grown(thing->records, thing->count, sizeof r);
    thing->records[thing->count++] = r;
    return last_record(thing);
}

/* An XID line that a rewrite merely keeps is the same event, and must not fire again. */
static struct record *kept_xid(int gpu, int code)
{
    for (size_t i = 0; timeline.rewritten && i < timeline.things[XID].count; i++) {
        struct record *r = timeline.things[XID].all[i].records;
        if (r->gpu == gpu && r->id == code && r->until == timeline.at) return r->until = FOREVER, r;
    }
    return NULL;
}

static int next_xid_rank(void)
{
    size_t count = timeline.things[XID].count;
    const struct record *previous = count ? timeline.things[XID].all[count - 1].records : NULL;
    return previous && previous->from == timeline.at ? previous->rank + 1 : 0;
}

struct record *timeline_begin(const struct record *defaults)
{
    enum kind kind = defaults->kind;
    struct record *kept = kind == XID ? kept_xid(defaults->gpu, defaults->id) : NULL;
    if (kept) return kept;

    micros t = timeline.at;
    struct thing *thing = kind == XID || kind == FAULT ? NULL : find_thing(kind, defaults->gpu, defaults->id);
    struct record *old = thing ? last_record(thing) : NULL;
    bool open = old && old->until == FOREVER;
    struct record r = open ? *old : *defaults;
    for (int s = 0; old && s < SIGNALS; s++) r.totals[s] = total_within(old, s, t);
    r.since = old && old->until >= t ? old->since : t;
    r.from = t, r.until = FOREVER;
    if (kind == XID) r.rank = next_xid_rank();
    if (open) old->until = t;
    return append(thing, r);
}

bool timeline_end(enum kind kind, int gpu, int id)
{
    bool found = false;
    for (size_t i = 0; i < timeline.things[kind].count; i++) {
        struct record *r = last_record(&timeline.things[kind].all[i]);
        if (r->gpu == gpu && r->id == id && r->until == FOREVER) r->until = timeline.at, found = true;
    }
    return found;
}

void timeline_inherit(const struct timeline *old, micros from)
{
    timeline.rewritten = true;
    for (enum kind kind = 0; kind < KINDS; kind++)
        for (size_t i = 0; i < old->things[kind].count; i++) {
            const struct thing *source = &old->things[kind].all[i];
            struct thing *copy = NULL;
            for (const struct record *r = source->records; r <= last_record(source); r++) {
                if (r->from > timeline.at || r->until <= from) continue;
                struct record *kept = append(copy, *r);
                if (kept->until > timeline.at) kept->until = timeline.at;
                copy = thing_of(kept);
            }
        }
}

void timeline_free(struct timeline *old)
{
    for (enum kind kind = 0; kind < KINDS; kind++) {
        for (size_t i = 0; i < old->things[kind].count; i++) free(old->things[kind].all[i].records);
        free(old->things[kind].all);
    }
}
