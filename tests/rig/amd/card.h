/* What a card is and what it reads, apart from the files that show it. */
#pragma once
#include "state.h"

#define MIB (1024.0 * 1024)
#define TICKS_PER_SECOND (1000 / 1.0002)
#define ENERGY_UNITS_PER_JOULE 65536

enum { AMD_VENDOR = 0x1002 };

struct model {
    const char *name; /* It is NULL for a card that has no product_name. */
    int device, class, gfx_target, dies, simds, mem_total, power_limit;
    enum table_kind table;
};

struct address { unsigned domain, bus, device, function; char text[16]; };

const struct model *card_model(const struct record *gpu);
bool card_is_mi300(const struct record *gpu);
bool card_is_second_die(const struct record *gpu);

/* The other GPU of an MI250X, if this one is die 0 and the other exists. */
const struct record *card_second_die(const struct record *gpu, micros t);

/* The text is empty if the `pci` key holds no address. */
struct address card_address(const struct record *gpu);

const char *card_name(const struct record *gpu);
int card_partitions(const struct record *gpu);
const char *card_partition_mode(const struct record *gpu);
bool partition_is_shown(const struct record *gpu, int slot, micros t);

/* These are 0 for a card that has none. */
uint64_t card_unique_id(const struct record *gpu);
uint64_t partition_unique_id(const struct record *gpu, int slot);

/* Memory is in bytes, and power in watts. */
uint64_t card_memory_total(const struct record *gpu);
uint64_t card_memory_used(const struct record *gpu, micros t);
int card_power_limit(const struct record *gpu);
double card_power(const struct record *gpu, micros t);
double card_joules(const struct record *gpu, micros t);

/* The gauges are in percent, and show the script's lies. */
double die_gauge(const struct record *gpu, int die, micros t);
double card_gauge(const struct record *gpu, micros t);

/* A busy counter adds the utilization, in percent, at each tick. */
double die_busy_count(const struct record *gpu, int die, micros t);
double card_busy_count(const struct record *gpu, micros t);

/* The `temp` key is the junction's temperature, and the other sensors are a little cooler. */
enum sensor { JUNCTION = 0, EDGE = -5, MEMORY = -8 };
double card_celsius(const struct record *gpu, enum sensor sensor, micros t);
