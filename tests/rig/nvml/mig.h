/* How a GPU is split. A slot is a compute instance, and several may share a GPU instance. */
#pragma once
#include "call.h"

bool in_mig_mode(const struct record *gpu, micros t);

/* Of the slots that share a GPU instance, the lowest describes it. NULL if there is none. */
const struct record *gpu_instance(int gpu, int gi, micros t);

/* The ids of the MIG instance that a process or an XID belongs to. */
void instance_ids(const struct record *r, micros t, u32 *gi, u32 *ci);

/* The record that has the handle's memory and GPM figures: the GPU, or the GPU instance. */
static inline const struct record *hardware(const struct call *c)
{
    return c->self == c->gpu ? c->gpu : gpu_instance(c->gpu->gpu, c->self->gi, c->now);
}

struct shape { u32 gi_slices, ci_slices; const char *gi_profile; };

/* The call's handle must be a MIG instance. */
struct shape shape_of(const struct call *c);
