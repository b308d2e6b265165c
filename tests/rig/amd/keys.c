/* The keys of the state file, their defaults, and the signals that follow from them. */
#include "card.h"
#include "keys.h"
#include "server.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define WRAP 4294967296.0

const struct word kinds[] = {{"driver", DRIVER}, {"gpu", GPU}, {"part", PART}, {"proc", PROC}, {"fault", FAULT}, {0}};

static const struct word models[] = {
    {"mi300x", MI300X}, {"mi300a", MI300A}, {"mi308x", MI308X},
    {"mi210", MI210}, {"mi250x", MI250X}, {"radeon", RADEON}, {"apu", APU}, {0},
};
static const struct word tables[] = {
    {"1.3", V1_3}, {"1.4", V1_4}, {"1.5", V1_5}, {"1.6", V1_6}, {"1.7", V1_7}, {"1.8", V1_8}, {"1.9", V1_9},
    {"1.9w", V1_9_WIDE}, {"unknown", UNKNOWN_TABLE}, {"short", SHORT_TABLE}, {"ones", ONES_TABLE}, {0},
};
static const struct word modes[] = {{"spx", SPX}, {"dpx", DPX}, {"tpx", TPX}, {"qpx", QPX}, {"cpx", CPX}, {0}};
static const struct word errors[] = {{"ebusy", EBUSY}, {"eperm", EPERM}, {"enodev", ENODEV}, {"eio", EIO}, {"enoent", ENOENT}, {0}};

#define NVIDIA_ONLY(name, kinds) {name, kinds, IGNORED, 0, 0, NULL}

const struct key keys[] = {
    {"version", ON(DRIVER), TEXT, AT(version), NULL},
    {"loaded", ON(DRIVER), NUMBER, AT(loaded), NULL},
    {"nvidia", ON(DRIVER), NUMBER, AT(nvidia), NULL},
    {"model", ON(GPU), WORD, AT(model), models},
    {"table", ON(GPU), WORD, AT(table), tables},
    {"name", ON(GPU), TEXT, AT(name), NULL},
    {"pci", ON(GPU), TEXT, AT(pci), NULL},
    {"render", ON(GPU), NUMBER, AT(render), NULL},
    {"card", ON(GPU), NUMBER, AT(card), NULL},
    {"unique_id", ON(GPU), FORCED, AT(unique_id), NULL},
    {"partition", ON(GPU), WORD, AT(partition), modes},
    {"shared_id", ON(GPU), NUMBER, AT(shared_id), NULL},
    {"die_ids", ON(GPU), NUMBER, AT(die_ids), NULL},
    {"suspended", ON(GPU), NUMBER, AT(suspended), NULL},
    {"mem_total", ON(GPU), NUMBER, AT(mem_total), NULL},
    {"power_limit", ON(GPU), NUMBER, AT(power_limit), NULL},
    {"fan", ON(GPU), NUMBER, AT(fan), NULL},
    {"ecc_corrected", ON(GPU), NUMBER, AT(ecc_corrected), NULL},
    {"ecc_uncorrected", ON(GPU), NUMBER, AT(ecc_uncorrected), NULL},
    {"ecc_deferred", ON(GPU), NUMBER, AT(ecc_deferred), NULL},
    {"gauge", ON(GPU), NUMBER, AT(gauge), NULL},
    {"gauge_scale", ON(GPU), REAL, AT(gauge_scale), NULL},
    {"busy_scale", ON(GPU), REAL, AT(busy_scale), NULL},
    {"energy_scale", ON(GPU), REAL, AT(energy_scale), NULL},
    {"energy_stuck", ON(GPU), NUMBER, AT(energy_stuck), NULL},
    {"busy_wraps_in", ON(GPU), REAL, AT(busy_wraps_in), NULL},
    {"ticks_wraps_in", ON(GPU), REAL, AT(ticks_wraps_in), NULL},
    {"reset", ON(GPU), NUMBER, AT(reset), NULL},
    {"util", ON(GPU) | ON(PART), WAVE, AT(waves[UTIL]), NULL},
    {"mem_util", ON(GPU), WAVE, AT(waves[MEM_UTIL]), NULL},
    {"mem", ON(GPU) | ON(PART) | ON(PROC), WAVE, AT(waves[MEM]), NULL},
    {"power", ON(GPU), WAVE, AT(waves[POWER]), NULL},
    {"temp", ON(GPU), WAVE, AT(waves[TEMP]), NULL},
    {"power_violation", ON(GPU), WAVE, AT(waves[POWER_VIOLATION]), NULL},
    {"thermal_violation", ON(GPU), WAVE, AT(waves[THERMAL_VIOLATION]), NULL},
    {"hw_slowdown", ON(GPU), WAVE, AT(waves[HW_SLOWDOWN]), NULL},
    {"xgmi_read", ON(GPU), WAVE, AT(waves[XGMI_READ]), NULL},
    {"xgmi_write", ON(GPU), WAVE, AT(waves[XGMI_WRITE]), NULL},
    {"hidden", ON(PART), NUMBER, AT(hidden), NULL},
    {"slot", ON(PROC), NUMBER, AT(slot), NULL},
    {"context_mem", ON(PROC), WAVE, AT(waves[CONTEXT_MEM]), NULL},
    {"call", ON(FAULT), TEXT, AT(call), NULL},
    {"error", ON(FAULT), NUMBER, AT(error), errors},
    {"delay_ms", ON(FAULT), NUMBER, AT(delay_ms), NULL},
    {"hang", ON(FAULT), NUMBER, AT(hang), NULL},
    NVIDIA_ONLY("ideal", ON(DRIVER)),
    NVIDIA_ONLY("graphics", ON(GPU)),
    NVIDIA_ONLY("sm", ON(GPU)),
    NVIDIA_ONLY("occupancy", ON(GPU)),
    NVIDIA_ONLY("tensor", ON(GPU)),
    NVIDIA_ONLY("dram", ON(GPU)),
    NVIDIA_ONLY("power_brake", ON(GPU)),
    NVIDIA_ONLY("util", ON(PROC)),
    NVIDIA_ONLY("mem_util", ON(PROC)),
    NVIDIA_ONLY("type", ON(PROC)),
    {0},
};

struct record record_defaults(enum kind kind, int gpu, int id)
{
    struct record r = {.kind = kind, .gpu = gpu, .id = id};
    if (kind == DRIVER) strcpy(r.version, "6.14.14"), r.loaded = 1;
    if (kind == GPU) {
        sprintf(r.pci, "0000:%02x:00.0", 0x10 + 4 * gpu);
        r.render = 128 + MAX_SLOTS * gpu, r.card = gpu + 1, r.fan = 40;
        r.table = r.mem_total = r.power_limit = r.gauge = UNSET;
        r.gauge_scale = r.busy_scale = r.energy_scale = 100;
        r.waves[POWER].high = 70, r.waves[TEMP].high = 35;
        r.waves[FIRMWARE_TIME].high = r.waves[TICKING].high = 1;
    }
    return r;
}

bool record_is_usable(const struct record *r)
{
    return r->kind != GPU || (*card_address(r).text && card_model(r)->dies % card_partitions(r) == 0);
}

/* ---- What follows from a line ---- */

static struct record *next_record(enum kind kind, int gpu)
{
    struct record defaults = record_defaults(kind, gpu, 0);
    return timeline_begin(&defaults);
}

static struct wave scaled(struct wave w, double percent)
{
    w.high *= percent / 100, w.low *= percent / 100;
    return w;
}

/* Each counter integrates a wave of its own, so it bends and does not jump when a key changes. */
static void derive_waves(struct record *gpu)
{
    gpu->waves[COUNTED_POWER] = scaled(gpu->waves[POWER], gpu->energy_stuck ? 0 : gpu->energy_scale);
    int dies = card_model(gpu)->dies;
    for (int die = 0; die < dies; die++) {
        const struct record *part = state_find(PART, gpu->gpu, die * card_partitions(gpu) / dies, timeline.at);
        struct wave util = (part && part->has_util ? part : gpu)->waves[UTIL];
        gpu->waves[DIE_UTIL + die] = util;
        gpu->waves[COUNTED_DIE_UTIL + die] = scaled(util, gpu->busy_scale);
    }
}

static void change_generation(void) { next_record(DRIVER, ALL_GPUS)->totals[GENERATION]++; }

static void notice_new_layout(struct record *gpu)
{
    int shown = 0;
    for (int slot = 0; slot < MAX_SLOTS; slot++) shown |= partition_is_shown(gpu, slot, timeline.at) << slot;
    char layout[sizeof gpu->layout];
    snprintf(layout, sizeof layout, "%s %d %d %d %x %" PRIx64 " %" PRIx64, gpu->pci, gpu->model, gpu->render,
        gpu->mem_total, shown | gpu->partition << MAX_SLOTS, partition_unique_id(gpu, 0), partition_unique_id(gpu, 1));
    if (strcmp(layout, gpu->layout)) change_generation();
    strcpy(gpu->layout, layout);
}

/* Undated lines have been true since before the boot, so for them "now" is when the file was made. */
static void set_total(struct record *gpu, enum signal s, double total)
{
    micros now = timeline.at < time_of_boot() ? time_of_state_file() : timeline.at;
    gpu->totals[s] += total - signal_total(gpu, s, now);
}

static void reset_counters(struct record *gpu)
{
    /* An MI250X has one energy counter, and it belongs to die 0. */
    double joules = gpu->totals[COUNTED_POWER] - card_joules(gpu, timeline.at);
    memset(gpu->totals, 0, sizeof gpu->totals);
    gpu->totals[COUNTED_POWER] = joules;
}

static void after_gpu_line(struct record *gpu, char **pairs)
{
    derive_waves(gpu);
    if (line_has_key(pairs, "reset") && gpu->reset) reset_counters(gpu);
    if (line_has_key(pairs, "ticks_wraps_in")) set_total(gpu, TICKING, WRAP / TICKS_PER_SECOND - gpu->ticks_wraps_in);
    if (line_has_key(pairs, "busy_wraps_in"))
        for (int die = 0; die < MAX_DIES; die++)
            set_total(gpu, COUNTED_DIE_UTIL + die, WRAP / TICKS_PER_SECOND - 100 * gpu->busy_wraps_in);
    notice_new_layout(gpu);
}

/* The dies' counters are in the card's record, so a change of a partition starts a new one. */
static void after_partition_change(int number)
{
    if (!state_find(GPU, number, 0, timeline.at)) return;
    struct record *gpu = next_record(GPU, number);
    derive_waves(gpu);
    notice_new_layout(gpu);
}

void after_line(struct record *r, char **pairs)
{
    if (r->kind == DRIVER && line_has_key(pairs, "loaded")) r->totals[GENERATION]++;
    if (r->kind == GPU) after_gpu_line(r, pairs);
    if (r->kind == PART) {
        r->has_util |= line_has_key(pairs, "util");
        after_partition_change(r->gpu);
    }
}

void after_end(enum kind kind, int gpu)
{
    if (kind == GPU) change_generation();
    if (kind == PART) after_partition_change(gpu);
}
