/* XID events, and the sets that deliver them. */
#include "call.h"
#include "mig.h"

#include <pthread.h>
#include <stdlib.h>

#define EVENT_POLL (SECOND / 50)

/* How far a set has come through one GPU's XIDs. A time and a rank name a line across reloads. */
struct cursor { bool watching; micros time; int rank, delivered; };

struct event_set { pthread_mutex_t lock; struct cursor gpus[MAX_GPUS]; };

/* Moves the cursor over one event of this line, if the line has any left. */
static bool advance(struct cursor *cursor, const struct record *xid)
{
    if (xid->from > cursor->time || (xid->from == cursor->time && xid->rank > cursor->rank))
        *cursor = (struct cursor){true, xid->from, xid->rank, 0};
    if (xid->from != cursor->time || xid->rank != cursor->rank || cursor->delivered >= xid->count) return false;
    cursor->delivered++;
    return true;
}

/* A lost GPU's XIDs come first, and only then the error that says it is lost. */
static int next_event(struct event_set *set, const char *call, micros now, struct event *out)
{
    EACH_EVER(r, XID) {
        if (r->from > now || !set->gpus[r->gpu].watching || !advance(&set->gpus[r->gpu], r)) continue;
        *out = (struct event){.device = (void *)handle_for(r->gpu, NO_SLOT), .type = EVENT_XID, .xid = r->id};
        instance_ids(r, r->from, &out->gi, &out->ci);
        return OK;
    }
    for (int gpu = 0; gpu < MAX_GPUS; gpu++)
        if (set->gpus[gpu].watching && (!state_find(GPU, gpu, 0, now) || faults_for(call, gpu, now).error == GPU_LOST))
            return GPU_LOST;
    return TIMEOUT;
}

API nvmlEventSetCreate(struct event_set **out)
{
    ENTER(NULL, NO_DEVICE, out);
    if (!(*out = calloc(1, sizeof **out))) return UNKNOWN;
    pthread_mutex_init(&(*out)->lock, NULL);
    return OK;
}

API nvmlEventSetFree(struct event_set *set)
{
    if (!set) return INVALID_ARGUMENT;
    pthread_mutex_destroy(&set->lock);
    free(set);
    return OK;
}

API nvmlDeviceGetSupportedEventTypes(device d, u64 *out)
{
    ENTER(d, WHOLE_GPU, out);
    *out = EVENTS_SUPPORTED;
    return OK;
}

API nvmlDeviceRegisterEvents(device d, u64 types, struct event_set *set)
{
    ENTER(d, WHOLE_GPU, set);
    if (types & ~(u64)EVENTS_SUPPORTED) return NOT_SUPPORTED;
    if (!(types & EVENT_XID)) return OK;

    /* What happened before now is never delivered. */
    struct cursor start = {.watching = true};
    EACH_EVER(r, XID)
        if (r->gpu == d->gpu && r->from <= c.now) start = (struct cursor){true, r->from, r->rank, r->count};
    pthread_mutex_lock(&set->lock);
    if (!set->gpus[d->gpu].watching) set->gpus[d->gpu] = start;
    pthread_mutex_unlock(&set->lock);
    return OK;
}

API nvmlEventSetWait_v2(struct event_set *set, struct event *out, u32 timeout_ms)
{
    CALL(NULL, NO_DEVICE, set && out, false);
    if (c.status && c.status != GPU_LOST) return c.status;
    micros deadline = c.now + timeout_ms * MILLISECOND;
    for (micros now = c.now;; now = time_now()) {
        pthread_mutex_lock(&set->lock);
        int status = next_event(set, __func__, now, out);
        pthread_mutex_unlock(&set->lock);
        if (status != TIMEOUT || now >= deadline) return status;
        if ((status = call_sleep(deadline - now < EVENT_POLL ? deadline - now : EVENT_POLL))) return status;
    }
}
