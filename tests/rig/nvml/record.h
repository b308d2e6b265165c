/* What the state file can say of an NVIDIA node. Include "state.h", which includes this. */
#pragma once

#define STANDIN_NAME "NVML stand-in"
#define OUTLIVES_CLIENTS false

enum { MAX_SLOTS = 7 };
enum process_type { COMPUTE, GRAPHICS, MPS };

enum signal {
    UTIL, MEM_UTIL, MEM, POWER, TEMP,
    COUNTED_POWER, /* what the energy counter adds up, which a faulty counter gets wrong */
    POWER_VIOLATION, THERMAL_VIOLATION, HW_SLOWDOWN, POWER_BRAKE,
    GPM_GRAPHICS, GPM_SM, GPM_OCCUPANCY, GPM_TENSOR, GPM_DRAM,
    NVLINK_TX, NVLINK_RX, PCIE_TX, PCIE_RX,
    SIGNALS
};

/* The settings whose default depends on whether the driver is ideal. */
enum quirk { RING_AHEAD_MS, RING_DRIFT, RING_JITTER, IDLE_SAMPLES, ENERGY_STEP_MS, VIOLATION_STEP_MS, QUIRKS };

struct record {
    COMMON_MEMBERS
    double quirks[QUIRKS]; /* NaN where the file leaves the default */

    char name[96], uuid[96], pci[32], version[32], profile[32], call[64];
    int wide_v3, ideal, overlap_abort;
    int minor, arch, mem_total, mem_reserved, power_limit, sm_clock, mem_clock;
    int ecc_corrected, ecc_uncorrected, remapped, remap_pending, remap_failed, recovery;
    int nvlinks, nvlinks_down, nvlinks_asleep, pcie_replays, pcie_wide;
    int sample_ms, ring, ring_from_boot, ring_instants, ring_frozen, energy_stuck, gpm, mig;
    double ring_scale, gauge_scale, energy_scale, gpm_scale, cpu_power;
    int gi, ci, ci_slices, slot, type, count;
    int error, delay_ms, hang, crash;
    struct forced forced;
};

double state_quirk(const struct record *gpu, enum quirk q, micros t);
