/* What the state file can say of an AMD node. Include "state.h", which includes this. */
#pragma once

#define STANDIN_NAME "AMD stand-in"
#define OUTLIVES_CLIENTS true

/* The shared code knows a partition by NVIDIA's name for the same idea. */
#define PART MIG

enum { MAX_DIES = 8, MAX_SLOTS = MAX_DIES };
enum { UNSET = -1 };

enum signal {
    UTIL, MEM_UTIL, MEM, CONTEXT_MEM, POWER, TEMP,
    POWER_VIOLATION, THERMAL_VIOLATION, HW_SLOWDOWN, XGMI_READ, XGMI_WRITE,
    /* The signals from here on follow from the keys, and no key sets them. */
    COUNTED_POWER, /* This is what the energy counter adds up, which a faulty counter gets wrong. */
    FIRMWARE_TIME, TICKING, /* Each is always 1, so its total is a number of seconds. */
    GENERATION, /* The driver's total counts the changes of the topology. */
    DIE_UTIL,
    COUNTED_DIE_UTIL = DIE_UTIL + MAX_DIES,
    SIGNALS = COUNTED_DIE_UTIL + MAX_DIES
};

enum model_id { MI300X, MI300A, MI308X, MI210, MI250X, RADEON, APU };
enum partition_mode { SPX, DPX, TPX, QPX, CPX };
enum table_kind { V1_3 = 3, V1_4, V1_5, V1_6, V1_7, V1_8, V1_9, V1_9_WIDE, UNKNOWN_TABLE, SHORT_TABLE, ONES_TABLE };

struct record {
    COMMON_MEMBERS

    char version[32];
    int loaded, nvidia;

    char name[96], pci[32];
    struct forced unique_id;
    int model, table, render, card, partition, shared_id, die_ids, suspended;
    int mem_total, power_limit, fan, ecc_corrected, ecc_uncorrected, ecc_deferred;
    int gauge, energy_stuck, reset;
    double gauge_scale, busy_scale, energy_scale, busy_wraps_in, ticks_wraps_in;
    char layout[128]; /* All that the topology shows of the card, to notice a change. */

    int hidden, has_util, slot;

    char call[64];
    int error, delay_ms, hang;
};
