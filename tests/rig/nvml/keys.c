/* The keys of the state file, and their defaults. README.md describes them. */
#include "abi.h"
#include "keys.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* A call keeps a whole ring on its stack. */
#define MAX_RING 10000

const struct word kinds[] = {
    {"driver", DRIVER}, {"gpu", GPU}, {"mig", MIG}, {"proc", PROC}, {"xid", XID}, {"fault", FAULT}, {0},
};
static const struct word archs[] = {
    {"pascal", PASCAL}, {"volta", VOLTA}, {"turing", TURING}, {"ampere", AMPERE},
    {"ada", ADA}, {"hopper", HOPPER}, {"blackwell", BLACKWELL}, {0},
};
static const struct word process_types[] = {{"compute", COMPUTE}, {"graphics", GRAPHICS}, {"mps", MPS}, {0}};
static const struct word recovery_actions[] = {
    {"none", 0}, {"reset", 1}, {"reboot", 2}, {"drain_p2p", 3}, {"drain_and_reset", 4}, {0},
};
static const struct word errors[] = {
    {"not_supported", NOT_SUPPORTED}, {"no_permission", NO_PERMISSION}, {"not_found", NOT_FOUND},
    {"driver_not_loaded", DRIVER_NOT_LOADED}, {"timeout", TIMEOUT}, {"gpu_lost", GPU_LOST},
    {"reset_required", RESET_REQUIRED}, {"operating_system", OPERATING_SYSTEM},
    {"version_mismatch", VERSION_MISMATCH}, {"unknown", UNKNOWN}, {0},
};

#define DEVICES (ON(GPU) | ON(MIG))

const struct key keys[] = {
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
    {"remap_pending", ON(GPU), NUMBER, AT(remap_pending), NULL},
    {"remap_failed", ON(GPU), NUMBER, AT(remap_failed), NULL},
    {"recovery", ON(GPU), NUMBER, AT(recovery), recovery_actions},
    {"nvlinks", ON(GPU), NUMBER, AT(nvlinks), NULL},
    {"nvlinks_down", ON(GPU), NUMBER, AT(nvlinks_down), NULL},
    {"nvlinks_asleep", ON(GPU), NUMBER, AT(nvlinks_asleep), NULL},
    {"pcie_replays", ON(GPU), NUMBER, AT(pcie_replays), NULL},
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
    {"nvlink_tx", ON(GPU), WAVE, AT(waves[NVLINK_TX]), NULL},
    {"nvlink_rx", ON(GPU), WAVE, AT(waves[NVLINK_RX]), NULL},
    {"pcie_tx", ON(GPU), WAVE, AT(waves[PCIE_TX]), NULL},
    {"pcie_rx", ON(GPU), WAVE, AT(waves[PCIE_RX]), NULL},
    {"pcie_wide", ON(GPU), NUMBER, AT(pcie_wide), NULL},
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
    {0},
};

struct record record_defaults(enum kind kind, int gpu, int id)
{
    struct record r = {.kind = kind, .gpu = gpu, .id = id, .slot = NO_SLOT, .count = 1};
    if (kind == DRIVER) strcpy(r.version, "580.82.07"), r.overlap_abort = 1;
    if (kind == GPU) {
        strcpy(r.name, "NVIDIA H100 80GB HBM3");
        sprintf(r.uuid, "GPU-%08x-0000-4000-8000-000000000000", gpu);
        sprintf(r.pci, "00000000:%02X:00.0", 0x10 + 4 * gpu);
        r.minor = gpu, r.arch = HOPPER, r.gpm = 1, r.nvlinks = 18;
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

double state_quirk(const struct record *gpu, enum quirk q, micros t)
{
    static const double ideal[QUIRKS] = {[IDLE_SAMPLES] = 1, [ENERGY_STEP_MS] = 100};
    static const double awkward[QUIRKS] = {
        [RING_AHEAD_MS] = 7000, [RING_DRIFT] = 10, [RING_JITTER] = 30, [IDLE_SAMPLES] = 0,
        [ENERGY_STEP_MS] = 250, [VIOLATION_STEP_MS] = 1000,
    };
    if (!isnan(gpu->quirks[q])) return gpu->quirks[q];
    return state_driver(t)->ideal ? ideal[q] : awkward[q];
}

bool record_is_usable(const struct record *r)
{
    return r->kind != GPU || (r->sample_ms && r->ring && r->ring <= MAX_RING && !(r->quirks[RING_JITTER] > 100));
}

/* The counter integrates a wave of its own, so it bends and does not jump when these keys change. */
static void derive_counted_power(struct record *gpu)
{
    double gain = gpu->energy_stuck ? 0 : gpu->energy_scale / 100;
    struct wave w = gpu->waves[POWER];
    w.high = (w.high + gpu->cpu_power) * gain, w.low = (w.low + gpu->cpu_power) * gain;
    gpu->waves[COUNTED_POWER] = w;
}

void after_line(struct record *r, char **pairs)
{
    if (r->kind != GPU) return;
    if (line_has_key(pairs, "util") && !line_has_key(pairs, "graphics")) r->waves[GPM_GRAPHICS] = r->waves[UTIL];
    derive_counted_power(r);
}

void after_end(enum kind kind, int gpu) { (void)kind, (void)gpu; }
