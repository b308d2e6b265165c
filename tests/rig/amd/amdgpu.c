/* The files that the amdgpu driver adds to a card's PCI folder. */
#include "card.h"
#include "table.h"
#include "tree.h"

#include <errno.h>
#include <inttypes.h>

/* ---- hwmon ---- */

static void add_temperature(struct listing *l, struct place at, int number, const char *label, enum sensor sensor)
{
    add(l, PLAIN, NAME("temp%d_label", number), "%s\n", label);
    add(l, SENSOR, NAME("temp%d_input", number), "%.0f\n", 1000 * card_celsius(at.gpu, sensor, at.now));
}

static void add_power(struct listing *l, struct place at)
{
    struct node *power = add_node(l, SENSOR, card_is_mi300(at.gpu) ? "power1_input" : "power1_average");
    append(power, "%.0f\n", 1e6 * card_power(at.gpu, at.now));
    if (power && card_is_second_die(at.gpu)) power->error = EOPNOTSUPP;
    add(l, PLAIN, "power1_label", "PPT\n");
    add(l, SENSOR, "power1_cap", "%.0f\n", 1e6 * card_power_limit(at.gpu));
    add(l, SENSOR, "power1_cap_default", "%.0f\n", 1e6 * card_power_limit(at.gpu));
    add(l, SENSOR, "power1_cap_max", "%.0f\n", 1e6 * card_power_limit(at.gpu));
    add(l, SENSOR, "power1_cap_min", "0\n");
}

static void list_sensors(struct listing *l, struct place at)
{
    add(l, PLAIN, "name", "amdgpu\n");
    add(l, LINK, "device", "../../../%s", card_address(at.gpu).text);
    if (!card_is_mi300(at.gpu)) add_temperature(l, at, 1, "edge", EDGE);
    add_temperature(l, at, 2, "junction", JUNCTION);
    add_temperature(l, at, 3, "mem", MEMORY);
    add_power(l, at);
    if (at.gpu->model == RADEON) add(l, SENSOR, "pwm1", "%.0f\n", at.gpu->fan * 2.55);
    /* ROCm SMI 5.2 does not start without a voltage's label. */
    add(l, PLAIN, "in0_label", "vddgfx\n");
    add(l, SENSOR, "in0_input", "800\n");
}

static void list_hwmon(struct listing *l, struct place at)
{
    add_folder(l, NAME("hwmon%d", at.gpu->gpu), list_sensors, at);
}

void list_hwmon_class(struct listing *l, struct place at)
{
    EACH_CARD(at) {
        const char *name = NAME("hwmon%d", at.gpu->gpu);
        add(l, LINK, name, "../../" PCI_ROOT "/%s/hwmon/%s", card_address(at.gpu).text, name);
    }
}

/* ---- The card's own folder ---- */

static void list_ras(struct listing *l, struct place at)
{
    const struct record *gpu = at.gpu;
    /* The mask has a bit for each of the three blocks below. */
    add(l, PLAIN, "features", "feature mask: 0x7\n");
    add(l, SENSOR, "umc_err_count", "ue: %d\nce: %d\nde: %d\n", gpu->ecc_uncorrected, gpu->ecc_corrected,
        gpu->ecc_deferred);
    add(l, SENSOR, "sdma_err_count", "ue: 0\nce: 0\n");
    add(l, SENSOR, "gfx_err_count", "ue: 0\nce: 0\n");
}

void list_card(struct listing *l, struct place at)
{
    const struct record *gpu = at.gpu;
    add_folder(l, "drm", list_card_drm, at);
    add_folder(l, "hwmon", list_hwmon, at);
    if (gpu->model != RADEON) add_folder(l, "ras", list_ras, at);
    if (card_name(gpu)) add(l, PLAIN, "product_name", "%s\n", card_name(gpu));
    if (card_unique_id(gpu)) add(l, PLAIN, "unique_id", "%016" PRIx64 "\n", card_unique_id(gpu));
    /* ROCm SMI 5.2 passes over a card that lacks this file. */
    add(l, PLAIN, "vbios_version", "113-STANDIN-001\n");

    struct node *table = add_node(l, SENSOR, "gpu_metrics");
    if (table) table->size = table_write((unsigned char *)table->content, gpu, at.now);
    add(l, SENSOR, "gpu_busy_percent", "%.0f\n", card_gauge(gpu, at.now));
    add(l, SENSOR, "mem_busy_percent", "%.0f\n", signal_at(gpu, MEM_UTIL, at.now));
    add(l, SENSOR, "pp_dpm_sclk", "0: 500Mhz\n1: 2100Mhz *\n");
    add(l, SENSOR, "pp_dpm_mclk", "0: 900Mhz\n1: 1300Mhz *\n");
    add(l, SENSOR, "power_dpm_force_performance_level", "auto\n");

    if (gpu->model != MI300A) {
        add(l, PLAIN, "mem_info_vram_total", "%" PRIu64 "\n", card_memory_total(gpu));
        add(l, PLAIN, "mem_info_vram_used", "%" PRIu64 "\n", card_memory_used(gpu, at.now));
    }
    if (card_is_mi300(gpu)) {
        add(l, PLAIN, "current_compute_partition", "%s\n", card_partition_mode(gpu));
        add(l, PLAIN, "current_memory_partition", "NPS1\n");
    }
}
