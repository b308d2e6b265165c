/* Turns the lines of the state file into records. README.md gives the format. */
#include "abi.h"
#include "timeline.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A call keeps a whole ring on its stack. */
#define MAX_RING 10000

/* ---- Values ---- */

struct word { const char *text; int value; };

static const struct word kinds[] = {
    {"driver", DRIVER}, {"gpu", GPU}, {"mig", MIG}, {"proc", PROC}, {"xid", XID}, {"fault", FAULT}, {0},
};
static const struct word archs[] = {
    {"pascal", PASCAL}, {"volta", VOLTA}, {"turing", TURING}, {"ampere", AMPERE},
    {"ada", ADA}, {"hopper", HOPPER}, {"blackwell", BLACKWELL}, {0},
};
static const struct word process_types[] = {{"compute", COMPUTE}, {"graphics", GRAPHICS}, {"mps", MPS}, {0}};
static const struct word errors[] = {
    {"not_supported", NOT_SUPPORTED}, {"no_permission", NO_PERMISSION}, {"not_found", NOT_FOUND},
    {"driver_not_loaded", DRIVER_NOT_LOADED}, {"timeout", TIMEOUT}, {"gpu_lost", GPU_LOST},
    {"reset_required", RESET_REQUIRED}, {"operating_system", OPERATING_SYSTEM},
    {"version_mismatch", VERSION_MISMATCH}, {"unknown", UNKNOWN}, {0},
};

static bool parse_word(const struct word *words, const char *text, int *out)
{
    for (; words && words->text && text; words++)
        if (!strcmp(words->text, text)) return *out = words->value, true;
    return false;
}

static bool parse_int(const char *text, int *out)
{
    int end = 0;
    return text && sscanf(text, "%9d%n", out, &end) == 1 && !text[end] && *out >= 0;
}

static bool parse_signed(const char *text, double *out)
{
    int end = 0;
    return text && sscanf(text, "%lf%n", out, &end) == 1 && !text[end] && *out > -1e12 && *out < 1e12;
}

static bool parse_real(const char *text, double *out) { return parse_signed(text, out) && *out >= 0; }

/* A negative number wraps, so -1 sets every bit. */
static bool parse_forced(const char *text, struct forced *out)
{
    char *end;
    errno = 0;
    *out = (struct forced){true, strtoull(text, &end, 10)};
    return end != text && !*end && !errno;
}

static micros to_micros(double seconds) { return seconds * SECOND + 0.5; }

static bool parse_wave(const char *text, struct wave *w)
{
    double high_s, low_s;
    int end = 0;
    *w = (struct wave){0};
    if (parse_real(text, &w->high)) return true;
    if (sscanf(text, "%lf:%lf,%lf:%lf%n", &w->high, &high_s, &w->low, &low_s, &end) != 4 || text[end]) return false;
    if (!(w->high >= 0 && w->low >= 0 && high_s >= 1e-6 && low_s >= 1e-6 && high_s + low_s < 1e9)) return false;
    w->high_for = to_micros(high_s);
    w->period = w->high_for + to_micros(low_s);
    return true;
}

/* "3", or "0-7" for several. */
static bool parse_gpus(const char *text, int *first, int *last)
{
    int end = 0;
    if (parse_int(text, first)) *last = *first;
    else if (!text || sscanf(text, "%2d-%2d%n", first, last, &end) != 2 || text[end]) return false;
    return 0 <= *first && *first <= *last && *last < MAX_GPUS;
}

/* ---- Keys ---- */

enum format { TEXT, NUMBER, REAL, SIGNED, WAVE, FORCED };
#define AT(member) offsetof(struct record, member), sizeof(((struct record *)0)->member)
#define ON(kind) (1 << (kind))
#define DEVICES (ON(GPU) | ON(MIG))

static const struct key {
    const char *name;
    int kinds;
    enum format format;
    size_t offset, size;
    const struct word *words;
} keys[] = {
    {"version", ON(DRIVER), TEXT, AT(version), NULL},
    {"wide_v3", ON(DRIVER), NUMBER, AT(wide_v3), NULL},
    {"ideal", ON(DRIVER), NUMBER, AT(ideal), NULL},
    {"overlap_abort", ON(DRIVER), NUMBER, AT(overlap_abort), NULL},
    {"name", ON(GPU), TEXT, AT(name), NULL},
    {"uuid", DEVICES, TEXT, AT(uuid), NULL},
    {"pci", ON(GPU), TEXT, AT(pci), NULL},
    {"minor", ON(GPU), NUMBER, AT(minor), NULL},
    {"arch", ON(GPU), NUMBER, AT(arch), archs},
    {"mem_total", DEVICES, NUMBER, AT(mem_total), NULL},
    {"mem_reserved", DEVICES, NUMBER, AT(mem_reserved), NULL},
    {"power_limit", ON(GPU), NUMBER, AT(power_limit), NULL},
    {"sm_clock", ON(GPU), NUMBER, AT(sm_clock), NULL},
    {"mem_clock", ON(GPU), NUMBER, AT(mem_clock), NULL},
    {"ecc_corrected", ON(GPU), NUMBER, AT(ecc_corrected), NULL},
    {"ecc_uncorrected", DEVICES, NUMBER, AT(ecc_uncorrected), NULL},
    {"remapped", ON(GPU), NUMBER, AT(remapped), NULL},
    {"sample_ms", ON(GPU), NUMBER, AT(sample_ms), NULL},
    {"ring", ON(GPU), NUMBER, AT(ring), NULL},
    {"idle_samples", ON(GPU), REAL, AT(quirks[IDLE_SAMPLES]), NULL},
    {"ring_ahead_ms", ON(GPU), SIGNED, AT(quirks[RING_AHEAD_MS]), NULL},
    {"ring_drift", ON(GPU), SIGNED, AT(quirks[RING_DRIFT]), NULL},
    {"ring_jitter", ON(GPU), REAL, AT(quirks[RING_JITTER]), NULL},
    {"ring_from_boot", ON(GPU), NUMBER, AT(ring_from_boot), NULL},
    {"ring_instants", ON(GPU), NUMBER, AT(ring_instants), NULL},
    {"ring_frozen", ON(GPU), NUMBER, AT(ring_frozen), NULL},
    {"ring_scale", ON(GPU), REAL, AT(ring_scale), NULL},
    {"gauge_scale", ON(GPU), REAL, AT(gauge_scale), NULL},
    {"energy_step_ms", ON(GPU), REAL, AT(quirks[ENERGY_STEP_MS]), NULL},
    {"energy_scale", ON(GPU), REAL, AT(energy_scale), NULL},
    {"energy_stuck", ON(GPU), NUMBER, AT(energy_stuck), NULL},
    {"cpu_power", ON(GPU), REAL, AT(cpu_power), NULL},
    {"violation_step_ms", ON(GPU), REAL, AT(quirks[VIOLATION_STEP_MS]), NULL},
    {"gpm_scale", ON(GPU), REAL, AT(gpm_scale), NULL},
    {"gpm", ON(GPU), NUMBER, AT(gpm), NULL},
    {"mig", ON(GPU), NUMBER, AT(mig), NULL},
    {"energy", ON(GPU), REAL, AT(totals[COUNTED_POWER]), NULL},
    {"util", ON(GPU) | ON(PROC), WAVE, AT(waves[UTIL]), NULL},
    {"mem_util", ON(GPU) | ON(PROC), WAVE, AT(waves[MEM_UTIL]), NULL},
    {"mem", DEVICES | ON(PROC), WAVE, AT(waves[MEM]), NULL},
    {"power", ON(GPU), WAVE, AT(waves[POWER]), NULL},
    {"temp", ON(GPU), WAVE, AT(waves[TEMP]), NULL},
    {"power_violation", ON(GPU), WAVE, AT(waves[POWER_VIOLATION]), NULL},
    {"thermal_violation", ON(GPU), WAVE, AT(waves[THERMAL_VIOLATION]), NULL},
    {"hw_slowdown", ON(GPU), WAVE, AT(waves[HW_SLOWDOWN]), NULL},
    {"power_brake", ON(GPU), WAVE, AT(waves[POWER_BRAKE]), NULL},
    {"graphics", DEVICES, WAVE, AT(waves[GPM_GRAPHICS]), NULL},
    {"sm", DEVICES, WAVE, AT(waves[GPM_SM]), NULL},
    {"occupancy", DEVICES, WAVE, AT(waves[GPM_OCCUPANCY]), NULL},
    {"tensor", DEVICES, WAVE, AT(waves[GPM_TENSOR]), NULL},
    {"dram", DEVICES, WAVE, AT(waves[GPM_DRAM]), NULL},
    {"profile", ON(MIG), TEXT, AT(profile), NULL},
    {"gi", ON(MIG), NUMBER, AT(gi), NULL},
    {"ci", ON(MIG), NUMBER, AT(ci), NULL},
    {"ci_slices", ON(MIG), NUMBER, AT(ci_slices), NULL},
    {"count", ON(XID), NUMBER, AT(count), NULL},
    {"slot", ON(PROC) | ON(XID), NUMBER, AT(slot), NULL},
    {"type", ON(PROC), NUMBER, AT(type), process_types},
    {"call", ON(FAULT), TEXT, AT(call), NULL},
    {"error", ON(FAULT), NUMBER, AT(error), errors},
    {"delay_ms", ON(FAULT), NUMBER, AT(delay_ms), NULL},
    {"hang", ON(FAULT), NUMBER, AT(hang), NULL},
    {"crash", ON(FAULT), NUMBER, AT(crash), NULL},
    {"value", ON(FAULT), FORCED, AT(forced), NULL},
};

static bool set_key(struct record *r, const char *pair)
{
    size_t length = strcspn(pair, "=");
    if (!pair[length]) return false;
    const char *value = pair + length + 1;
    for (const struct key *k = keys; k < keys + COUNT(keys); k++) {
        if (!(k->kinds & ON(r->kind)) || strlen(k->name) != length || strncmp(k->name, pair, length)) continue;
        void *member = (char *)r + k->offset;
        switch (k->format) {
        case TEXT: return (size_t)snprintf(member, k->size, "%s", value) < k->size;
        case NUMBER: return parse_word(k->words, value, member) || parse_int(value, member);
        case WAVE: return parse_wave(value, member);
        case REAL: return parse_real(value, member);
        case SIGNED: return parse_signed(value, member);
        case FORCED: return parse_forced(value, member);
        }
    }
    return false;
}

static struct record defaults(enum kind kind, int gpu, int id)
{
    struct record r = {.kind = kind, .gpu = gpu, .id = id, .slot = NO_SLOT, .count = 1};
    if (kind == DRIVER) strcpy(r.version, "580.82.07"), r.overlap_abort = 1;
    if (kind == GPU) {
        strcpy(r.name, "NVIDIA H100 80GB HBM3");
        sprintf(r.uuid, "GPU-%08x-0000-4000-8000-000000000000", gpu);
        sprintf(r.pci, "00000000:%02X:00.0", 0x10 + 4 * gpu);
        r.minor = gpu, r.arch = HOPPER, r.gpm = 1;
        r.mem_total = 81559, r.mem_reserved = 480;
        r.power_limit = 700, r.sm_clock = 1980, r.mem_clock = 2619;
        r.sample_ms = 200, r.ring = 72;
        r.ring_scale = r.gauge_scale = r.energy_scale = r.gpm_scale = 100;
        for (enum quirk q = 0; q < QUIRKS; q++) r.quirks[q] = NAN;
        r.waves[POWER].high = 70, r.waves[TEMP].high = 35;
    }
    if (kind == MIG) {
        strcpy(r.profile, "1g.10gb");
        sprintf(r.uuid, "MIG-%08x-%04x-5000-8000-000000000000", gpu, id);
        r.gi = id + 1, r.mem_total = 9984;
    }
    return r;
}

static bool has_usable_ring(const struct record *gpu)
{
    return gpu->sample_ms && gpu->ring && gpu->ring <= MAX_RING && !(gpu->quirks[RING_JITTER] > 100);
}

/* The counter integrates a wave of its own, so it bends and does not jump when these keys change. */
static void derive_counted_power(struct record *gpu)
{
    double gain = gpu->energy_stuck ? 0 : gpu->energy_scale / 100;
    struct wave w = gpu->waves[POWER];
    w.high = (w.high + gpu->cpu_power) * gain, w.low = (w.low + gpu->cpu_power) * gain;
    gpu->waves[COUNTED_POWER] = w;
}

/* ---- Lines ---- */

/* Splits a line in place at blanks outside double quotes, and drops a comment. */
static void split(char *line, char **words, size_t room)
{
    for (; room > 1 && *(line += strspn(line, " \t\r")) && *line != '#'; room--) {
        char *out = *words++ = line;
        for (bool quoted = false; *line && (quoted || !strchr(" \t\r", *line)); line++)
            if (*line == '"') quoted = !quoted;
            else *out++ = *line;
        if (*line) line++;
        *out = 0;
    }
    *words = NULL;
}

const char *parse_line(char *line)
{
    char *words[64], **word = words;
    split(line, words, COUNT(words));
    const char *head = *word;
    if (!head) return NULL;
    if (!strcmp(head, "at")) {
        double seconds;
        if (!parse_real(word[1], &seconds) || word[2]) return head;
        micros next = to_micros(seconds) + (word[1][0] == '+' ? timeline.at : 0);
        if (next < timeline.at) return word[1];
        timeline.at = next;
        return NULL;
    }

    bool ending = !strcmp(head, "end");
    int kind, first = ALL_GPUS, last = ALL_GPUS, id = 0;
    word += ending;
    if (!parse_word(kinds, *word++, &kind)) return head;
    if (kind == FAULT && *word && !strcmp(*word, "all")) word++;
    else if (kind != DRIVER && !parse_gpus(*word++, &first, &last)) return word[-1] ?: head;
    if (kind == MIG || kind == PROC || kind == XID)
        if (!parse_int(*word++, &id) || (kind == MIG && id >= MAX_SLOTS)) return word[-1] ?: head;

    for (int gpu = first; gpu <= last; gpu++) {
        if (ending) {
            if (*word || kind == DRIVER || !timeline_end(kind, gpu, id)) return *word ?: head;
            continue;
        }
        struct record fresh = defaults(kind, gpu, id), *r = timeline_begin(&fresh);
        bool has_util = false, has_graphics = false;
        for (char **pair = word; *pair; pair++) {
            has_util |= !strncmp(*pair, "util=", 5), has_graphics |= !strncmp(*pair, "graphics=", 9);
            if (!set_key(r, *pair) || (kind == GPU && !has_usable_ring(r))) return *pair;
        }
        if (kind == GPU && has_util && !has_graphics) r->waves[GPM_GRAPHICS] = r->waves[UTIL];
        if (kind == GPU) derive_counted_power(r);
    }
    return NULL;
}
