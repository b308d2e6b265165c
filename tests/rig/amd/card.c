/* The models, and the readings that follow from a card's signals. */
#include "card.h"

#include <stdio.h>

static const struct model models[] = {
    [MI300X] = {"AMD Instinct MI300X", 0x74a1, 0x120000, 90402, 8, 1216, 196592, 750, V1_8},
    [MI300A] = {"AMD Instinct MI300A", 0x74a0, 0x120000, 90402, 6, 912, 131072, 550, V1_8},
    [MI308X] = {"AMD Instinct MI308X", 0x74a2, 0x120000, 90402, 4, 320, 196592, 650, V1_8},
    [MI210] = {"AMD Instinct MI210", 0x740f, 0x038000, 90010, 1, 416, 65520, 300, V1_3},
    [MI250X] = {"AMD Instinct MI250X", 0x7408, 0x038000, 90010, 1, 440, 65520, 560, V1_3},
    [RADEON] = {NULL, 0x747e, 0x030000, 110001, 1, 120, 16368, 236, V1_3},
    [APU] = {NULL, 0x15bf, 0x038000, 110003, 1, 24, 512, 54, V1_3},
};

/* ---- Identity ---- */

const struct model *card_model(const struct record *gpu) { return &models[gpu->model]; }
bool card_is_mi300(const struct record *gpu) { return card_model(gpu)->dies > 1; }
bool card_is_second_die(const struct record *gpu) { return gpu->model == MI250X && gpu->gpu % 2; }
const char *card_name(const struct record *gpu) { return *gpu->name ? gpu->name : card_model(gpu)->name; }

const struct record *card_second_die(const struct record *gpu, micros t)
{
    const struct record *next = gpu->model == MI250X ? state_find(GPU, gpu->gpu + 1, 0, t) : NULL;
    return next && card_is_second_die(next) ? next : NULL;
}

struct address card_address(const struct record *gpu)
{
    struct address a = {0};
    int end = 0;
    int found = sscanf(gpu->pci, "%x:%x:%x.%x%n", &a.domain, &a.bus, &a.device, &a.function, &end);
    if (found == 4 && !gpu->pci[end] && a.domain <= 0xffff && a.bus <= 0xff && a.device <= 0x1f && a.function <= 7)
        sprintf(a.text, "%04x:%02x:%02x.%x", a.domain, a.bus, a.device, a.function);
    return a;
}

/* ---- Partitions ---- */

int card_partitions(const struct record *gpu)
{
    static const int counts[] = {[SPX] = 1, [DPX] = 2, [TPX] = 3, [QPX] = 4};
    return gpu->partition == CPX ? card_model(gpu)->dies : counts[gpu->partition];
}

const char *card_partition_mode(const struct record *gpu)
{
    static const char *const names[] = {"SPX", "DPX", "TPX", "QPX", "CPX"};
    return names[gpu->partition];
}

bool partition_is_shown(const struct record *gpu, int slot, micros t)
{
    const struct record *part = state_find(PART, gpu->gpu, slot, t);
    return slot < card_partitions(gpu) && !(part && part->hidden);
}

uint64_t card_unique_id(const struct record *gpu)
{
    if (gpu->unique_id.set) return gpu->unique_id.value;
    return gpu->model == RADEON ? 0 : 0xa0d0000000000000 + gpu->gpu;
}

uint64_t partition_unique_id(const struct record *gpu, int slot)
{
    uint64_t id = card_unique_id(gpu);
    if (!id || gpu->shared_id || gpu->partition == SPX) return id;
    if (!gpu->die_ids) return id + ((uint64_t)slot << 32);
    uint64_t first_die = slot * card_model(gpu)->dies / card_partitions(gpu);
    return id + ((first_die + 1) << 40);
}

/* ---- Readings ---- */

uint64_t card_memory_total(const struct record *gpu)
{
    return MIB * (gpu->mem_total == UNSET ? card_model(gpu)->mem_total : gpu->mem_total);
}

uint64_t card_memory_used(const struct record *gpu, micros t)
{
    double used = signal_at(gpu, MEM, t);
    EACH(part, PART, t)
        if (part->gpu == gpu->gpu) used += signal_at(part, MEM, t);
    EACH(process, PROC, t)
        if (process->gpu == gpu->gpu) used += signal_at(process, MEM, t) + signal_at(process, CONTEXT_MEM, t);
    return MIB * used;
}

int card_power_limit(const struct record *gpu)
{
    if (card_is_second_die(gpu)) return 0;
    return gpu->power_limit == UNSET ? card_model(gpu)->power_limit : gpu->power_limit;
}

double card_power(const struct record *gpu, micros t)
{
    if (card_is_second_die(gpu)) return 0;
    const struct record *other = card_second_die(gpu, t);
    return signal_at(gpu, POWER, t) + (other ? signal_at(other, POWER, t) : 0);
}

double card_joules(const struct record *gpu, micros t)
{
    if (gpu->model == RADEON || card_is_second_die(gpu)) return 0;
    double joules = signal_total(gpu, COUNTED_POWER, t);
    /* What a second die used stays in the counter after that die is gone. */
    EACH_EVER(other, GPU)
        if (gpu->model == MI250X && other->gpu == gpu->gpu + 1 && card_is_second_die(other))
            joules += signal_total(other, COUNTED_POWER, t);
    return joules;
}

double die_gauge(const struct record *gpu, int die, micros t)
{
    return gpu->gauge == UNSET ? signal_at(gpu, DIE_UTIL + die, t) * gpu->gauge_scale / 100 : gpu->gauge;
}

double die_busy_count(const struct record *gpu, int die, micros t)
{
    return signal_total(gpu, COUNTED_DIE_UTIL + die, t) * TICKS_PER_SECOND;
}

static double mean_of_dies(const struct record *gpu, double of_die(const struct record *, int, micros), micros t)
{
    double sum = 0;
    for (int die = 0; die < card_model(gpu)->dies; die++) sum += of_die(gpu, die, t);
    return sum / card_model(gpu)->dies;
}

double card_gauge(const struct record *gpu, micros t) { return mean_of_dies(gpu, die_gauge, t); }
double card_busy_count(const struct record *gpu, micros t) { return mean_of_dies(gpu, die_busy_count, t); }

double card_celsius(const struct record *gpu, enum sensor sensor, micros t)
{
    double celsius = signal_at(gpu, TEMP, t) + sensor;
    return celsius > 0 ? celsius : 0;
}
