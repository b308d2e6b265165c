/* Lays out each version of `gpu_metrics`. A version is a list of fields, and the offsets follow from
 * their alignment, so they are not taken from the same place as the offsets in sgpu's decoder. */
#include "card.h"
#include "table.h"

#include <math.h>
#include <string.h>

#define NOT_KNOWN UINT64_MAX

enum { HEADER_SIZE = 4, SHORT_SIZE = 40, UNKNOWN_REVISION = 99, LINKS = 8 };

/* The numbers are the ids of version 1.9. */
enum field_id {
    HOTSPOT_TEMP, MEMORY_TEMP, REGULATOR_TEMP, WATTS, BUSY_NOW, MEMORY_BUSY_NOW, MEMORY_BANDWIDTH, ENERGY,
    DRIVER_TIME, TICKS, HOT_SIGNAL_TICKS, POWER_CAP_TICKS, SOCKET_HEAT_TICKS, REGULATOR_HEAT_TICKS,
    MEMORY_HEAT_TICKS, CLOCK_LOCKS, PCIE_WIDTH, PCIE_SPEED, XGMI_WIDTH, XGMI_SPEED, BUSY, MEMORY_BUSY,
    PCIE_TRAFFIC, PCIE_RATE, PCIE_RECOVERIES, PCIE_REPLAYS, PCIE_ROLLOVERS, PCIE_NAKS_SENT, PCIE_NAKS_RECEIVED,
    LINK_READ, LINK_WRITTEN, LINK_STATUS, FIRMWARE_CLOCK, GFX_CLOCK, SOC_CLOCK, VIDEO_CLOCK, DECODER_CLOCK,
    MEMORY_CLOCK, PARTITIONS, PCIE_FAR_RECOVERIES, DIE_BUSY_NOW, JPEG_BUSY, VIDEO_BUSY, DIE_BUSY,
    DIE_POWER_LIMITED, DIE_HEAT_LIMITED, DIE_UNDERUSED, DIE_LIMITED,
    /* These are only in the older versions. */
    EDGE_TEMP, THROTTLE_BITS, OTHER,
};

enum unit { NO_UNIT, MEGAHERTZ, CELSIUS, WATT, NANOSECOND, TEN_NANOSECONDS, GT_S, TENTH_GT_S, GB_S, KB, PERCENT };

static const enum unit units[OTHER] = {
    [HOTSPOT_TEMP ... REGULATOR_TEMP] = CELSIUS, [WATTS] = WATT, [BUSY_NOW ... MEMORY_BUSY_NOW] = PERCENT,
    [MEMORY_BANDWIDTH] = GB_S, [DRIVER_TIME] = NANOSECOND, [PCIE_SPEED] = TENTH_GT_S, [XGMI_SPEED] = GT_S,
    [BUSY ... PCIE_TRAFFIC] = PERCENT, [PCIE_RATE] = GB_S, [LINK_READ ... LINK_WRITTEN] = KB,
    [FIRMWARE_CLOCK] = TEN_NANOSECONDS, [GFX_CLOCK ... MEMORY_CLOCK] = MEGAHERTZ, [DIE_BUSY_NOW ... DIE_BUSY] = PERCENT,
};

struct table {
    unsigned char *bytes;
    size_t size;
    const struct record *gpu;
    micros now;
    enum table_kind kind;
    int first_die, dies; /* The fields by die show these dies. */
    int entries;
};

/* ---- Values ---- */

static uint64_t whole(double value) { return llround(value); }

/* The signal is a percentage of time. */
static uint64_t ticks_with(const struct table *t, enum signal s)
{
    return whole(signal_total(t->gpu, s, t->now) / 100 * TICKS_PER_SECOND);
}

/* Link 0 is the card's own place among the eight, and the other seven share the traffic. */
static uint64_t link_traffic(const struct table *t, enum signal s, int link)
{
    return link ? whole(signal_total(t->gpu, s, t->now) / (LINKS - 1)) : 0;
}

static uint64_t value_of(const struct table *t, enum field_id id, int index)
{
    const struct record *gpu = t->gpu;
    micros now = t->now;
    if (gpu->model == RADEON && (id == BUSY || id == MEMORY_BUSY || id == FIRMWARE_CLOCK)) return NOT_KNOWN;
    switch (id) {
    case EDGE_TEMP: return whole(card_celsius(gpu, EDGE, now));
    case HOTSPOT_TEMP: return whole(card_celsius(gpu, JUNCTION, now));
    case MEMORY_TEMP: case REGULATOR_TEMP: return whole(card_celsius(gpu, MEMORY, now));
    case WATTS: return whole(card_power(gpu, now));
    case ENERGY: return whole(card_joules(gpu, now) * ENERGY_UNITS_PER_JOULE);
    case BUSY_NOW: return whole(card_gauge(gpu, now));
    case MEMORY_BUSY_NOW: return whole(signal_at(gpu, MEM_UTIL, now));
    case BUSY: return whole(card_busy_count(gpu, now));
    case MEMORY_BUSY: return whole(signal_total(gpu, MEM_UTIL, now) * TICKS_PER_SECOND);
    case DIE_BUSY_NOW: return index < t->dies ? whole(die_gauge(gpu, t->first_die + index, now)) : NOT_KNOWN;
    case DIE_BUSY: return index < t->dies ? whole(die_busy_count(gpu, t->first_die + index, now)) : NOT_KNOWN;
    case DRIVER_TIME: return (now - time_of_boot()) * 1000;
    case FIRMWARE_CLOCK: return whole(signal_total(gpu, FIRMWARE_TIME, now) * 1e8);
    case TICKS: return whole(signal_total(gpu, TICKING, now) * TICKS_PER_SECOND);
    case HOT_SIGNAL_TICKS: return ticks_with(t, HW_SLOWDOWN);
    case POWER_CAP_TICKS: return ticks_with(t, POWER_VIOLATION);
    case SOCKET_HEAT_TICKS: return ticks_with(t, THERMAL_VIOLATION);
    case LINK_READ: return link_traffic(t, XGMI_READ, index);
    case LINK_WRITTEN: return link_traffic(t, XGMI_WRITE, index);
    case LINK_STATUS: return index ? 1 : NOT_KNOWN;
    case PARTITIONS: return card_partitions(gpu);
    case GFX_CLOCK: return index < card_model(gpu)->dies ? 2100 : NOT_KNOWN;
    case MEMORY_CLOCK: return 1300;
    case MEMORY_BANDWIDTH: return 5325;
    case PCIE_WIDTH: case XGMI_WIDTH: return 16;
    case PCIE_SPEED: return 320;
    case XGMI_SPEED: return 32;
    case REGULATOR_HEAT_TICKS: case MEMORY_HEAT_TICKS: case CLOCK_LOCKS: case THROTTLE_BITS: return 0;
    default: return NOT_KNOWN;
    }
}

/* ---- Fields ---- */

/* A value that is too large for its field wraps. */
static void put(struct table *t, int bits, uint64_t value)
{
    for (int shift = 0; shift < bits; shift += 8) t->bytes[t->size++] = value >> shift;
}

static void align(struct table *t, int bits)
{
    while (t->size % (bits / 8)) t->size++;
}

static void array(struct table *t, enum field_id id, int bits, int count)
{
    if (t->kind >= V1_9) {
        int type = bits == 16 ? 2 : bits == 32 ? 4 : 6;
        /* Linux 7.3 dropped the unit of the busy counters when it widened them. */
        enum unit unit = t->kind == V1_9_WIDE && (id == BUSY || id == MEMORY_BUSY) ? NO_UNIT : units[id];
        put(t, 64, unit << 24 | type << 20 | id << 10 | count);
        t->entries++;
    } else {
        align(t, bits);
    }
    for (int index = 0; index < count; index++) put(t, bits, value_of(t, id, index));
}

static void field(struct table *t, enum field_id id, int bits) { array(t, id, bits, 1); }

static void fields(struct table *t, enum field_id first, enum field_id last, int bits)
{
    for (enum field_id id = first; id <= last; id++) field(t, id, bits);
}

/* ---- Versions ---- */

static void write_1_3(struct table *t)
{
    field(t, EDGE_TEMP, 16);
    fields(t, HOTSPOT_TEMP, MEMORY_TEMP, 16);
    array(t, REGULATOR_TEMP, 16, 3);
    fields(t, BUSY_NOW, MEMORY_BUSY_NOW, 16);
    field(t, VIDEO_BUSY, 16);
    field(t, WATTS, 16);
    fields(t, ENERGY, DRIVER_TIME, 64);
    /* The mean clocks come first, and then the current ones. */
    for (int set = 0; set < 2; set++) {
        fields(t, GFX_CLOCK, SOC_CLOCK, 16);
        field(t, MEMORY_CLOCK, 16);
        array(t, VIDEO_CLOCK, 16, 4);
    }
    field(t, THROTTLE_BITS, 32);
    field(t, OTHER, 16); /* The fan's speed. */
    fields(t, PCIE_WIDTH, PCIE_SPEED, 16);
    fields(t, BUSY, MEMORY_BUSY, 32);
    array(t, MEMORY_TEMP, 16, 4);
    field(t, FIRMWARE_CLOCK, 64);
    array(t, OTHER, 16, 3); /* The voltages. */
    field(t, THROTTLE_BITS, 64);
}

static void write_dies(struct table *t, int first, int count)
{
    t->first_die = first, t->dies = count;
    array(t, DIE_BUSY_NOW, 32, MAX_DIES);
    array(t, JPEG_BUSY, 16, t->kind >= V1_8 ? 40 : 32);
    array(t, VIDEO_BUSY, 16, 4);
    array(t, DIE_BUSY, 64, MAX_DIES);
    if (t->kind == V1_7) array(t, DIE_LIMITED, 64, MAX_DIES);
    if (t->kind >= V1_8)
        for (enum field_id id = DIE_POWER_LIMITED; id <= DIE_LIMITED; id++) array(t, id, 64, MAX_DIES);
}

static void write_partitions(struct table *t)
{
    int partitions = card_partitions(t->gpu), each = card_model(t->gpu)->dies / partitions;
    field(t, PARTITIONS, 16);
    align(t, 64);
    for (int slot = 0; slot < MAX_SLOTS; slot++) write_dies(t, slot * each, slot < partitions ? each : 0);
}

/* Versions 1.4 to 1.9 keep one order, and each adds or drops a few fields. */
static void write_mi300(struct table *t)
{
    enum table_kind version = t->kind;
    int counter_bits = version == V1_9_WIDE ? 64 : 32;
    fields(t, HOTSPOT_TEMP, MEMORY_BUSY_NOW, 16);
    if (version <= V1_5) array(t, VIDEO_BUSY, 16, 4);
    if (version == V1_5) array(t, JPEG_BUSY, 16, 32);
    if (version >= V1_7) field(t, MEMORY_BANDWIDTH, 64);
    fields(t, ENERGY, DRIVER_TIME, 64);
    if (version <= V1_5) field(t, THROTTLE_BITS, 32);
    else fields(t, TICKS, MEMORY_HEAT_TICKS, counter_bits);
    field(t, CLOCK_LOCKS, 32);
    fields(t, PCIE_WIDTH, XGMI_SPEED, 16);
    fields(t, BUSY, MEMORY_BUSY, counter_bits);
    fields(t, PCIE_TRAFFIC, PCIE_ROLLOVERS, 64);
    if (version >= V1_5) fields(t, PCIE_NAKS_SENT, PCIE_NAKS_RECEIVED, 32);
    array(t, LINK_READ, 64, LINKS);
    array(t, LINK_WRITTEN, 64, LINKS);
    if (version >= V1_7) array(t, LINK_STATUS, 16, LINKS);
    if (version == V1_7 || version == V1_8) field(t, OTHER, 16); /* The driver pads here. */
    field(t, FIRMWARE_CLOCK, 64);
    array(t, GFX_CLOCK, 16, MAX_DIES);
    for (enum field_id id = SOC_CLOCK; id <= DECODER_CLOCK; id++) array(t, id, 16, 4);
    field(t, MEMORY_CLOCK, 16);
    if (version >= V1_6 && version <= V1_8) write_partitions(t);
    if (version >= V1_6) field(t, PCIE_FAR_RECOVERIES, 32);
    if (version >= V1_9) write_dies(t, 0, card_model(t->gpu)->dies);
}

size_t table_write(unsigned char out[TABLE_ROOM], const struct record *gpu, micros now)
{
    /* A damaged table starts out as the model's usual one. */
    bool is_version = gpu->table != UNSET && gpu->table <= V1_9_WIDE;
    enum table_kind kind = is_version ? (enum table_kind)gpu->table : card_model(gpu)->table;
    bool tagged = kind >= V1_9;
    struct table t = {.bytes = out, .size = HEADER_SIZE + (tagged ? 4 : 0), .gpu = gpu, .now = now, .kind = kind};

    memset(out, 0xff, TABLE_ROOM);
    if (kind == V1_3) write_1_3(&t);
    else write_mi300(&t);
    if (!tagged) align(&t, 64);
    size_t size = t.size;
    if (gpu->table == ONES_TABLE) memset(out, 0xff, size);

    t.size = 0;
    put(&t, 16, size);
    put(&t, 8, 1);
    put(&t, 8, gpu->table == UNKNOWN_TABLE ? UNKNOWN_REVISION : tagged ? V1_9 : kind);
    if (tagged) put(&t, 32, t.entries);
    return gpu->table == SHORT_TABLE ? SHORT_SIZE : size;
}
