/* The compute driver's folder: its topology, and the memory of each process. */
#include "card.h"
#include "tree.h"

#include <inttypes.h>

enum { CPU_NODES = 2, CORES_PER_NODE = 32, SYSTEM_HEAP = 0, VRAM_HEAP = 1, PCIE_LINK = 2 };

/* Steps through the partitions that the topology shows. A whole card is one partition. */
#define EACH_DEVICE(at) \
    EACH_CARD(at) \
        for ((at).slot = 0; (at).slot < MAX_SLOTS; (at).slot++) \
            if (partition_is_shown((at).gpu, (at).slot, (at).now))

/* The real id is a hash of the device's properties, so it too changes with the partition mode. */
static int gpu_id(struct place at)
{
    return at.gpu ? 10000 + 1000 * at.gpu->gpu + 10 * at.gpu->partition + at.slot : 0;
}

/* ---- The topology. The place of a CPU node has no GPU. ---- */

static void property(struct node *file, const char *name, uint64_t value)
{
    append(file, "%s %" PRIu64 "\n", name, value);
}

static void write_properties(struct node *file, struct place at)
{
    static const struct model cpu;
    const struct record *gpu = at.gpu;
    const struct model *model = gpu ? card_model(gpu) : &cpu;
    struct address address = gpu ? card_address(gpu) : (struct address){0};
    int partitions = gpu ? card_partitions(gpu) : 1;

    property(file, "cpu_cores_count", gpu ? 0 : CORES_PER_NODE);
    property(file, "simd_count", model->simds / partitions);
    property(file, "mem_banks_count", 1);
    property(file, "caches_count", 0);
    property(file, "io_links_count", gpu ? 1 : 0);
    property(file, "p2p_links_count", 0);
    property(file, "cpu_core_id_base", gpu ? 0 : at.number * CORES_PER_NODE);
    property(file, "max_waves_per_simd", gpu ? 8 : 0);
    property(file, "wave_front_size", gpu ? 64 : 0);
    property(file, "array_count", 4 * model->dies / partitions);
    property(file, "simd_arrays_per_engine", gpu ? 1 : 0);
    property(file, "cu_per_simd_array", gpu ? 10 : 0);
    property(file, "simd_per_cu", gpu ? 4 : 0);
    property(file, "gfx_target_version", model->gfx_target);
    property(file, "vendor_id", gpu ? AMD_VENDOR : 0);
    property(file, "device_id", model->device);
    property(file, "location_id", address.bus << 8 | address.device << 3 | address.function | at.slot);
    property(file, "domain", address.domain);
    property(file, "drm_render_minor", gpu ? gpu->render + at.slot : 0);
    property(file, "hive_id", 0);
    if (gpu) {
        property(file, "max_engine_clk_fcompute", 2100);
        property(file, "local_mem_size", 0);
        property(file, "unique_id", partition_unique_id(gpu, at.slot));
        property(file, "num_xcc", model->dies / partitions);
    }
    property(file, "max_engine_clk_ccompute", 2750);
}

static void list_memory_bank(struct listing *l, struct place at)
{
    struct node *file = add_node(l, PLAIN, "properties");
    property(file, "heap_type", at.gpu ? VRAM_HEAP : SYSTEM_HEAP);
    property(file, "size_in_bytes", at.gpu ? card_memory_total(at.gpu) / card_partitions(at.gpu) : 256ull << 30);
    property(file, "flags", 0);
    property(file, "width", at.gpu ? 8192 : 64);
    property(file, "mem_clk_max", 1300);
}

static void list_link_to_cpu(struct listing *l, struct place at)
{
    struct node *file = add_node(l, PLAIN, "properties");
    property(file, "type", PCIE_LINK);
    property(file, "node_from", at.number);
    property(file, "node_to", 0);
    property(file, "weight", 20);
    property(file, "min_bandwidth", 0);
    property(file, "max_bandwidth", 64000);
    property(file, "flags", 1);
}

static void list_memory_banks(struct listing *l, struct place at) { add_folder(l, "0", list_memory_bank, at); }
static void list_links(struct listing *l, struct place at) { add_folder(l, "0", list_link_to_cpu, at); }

/* This is the driver's name for the chip, and newer chips have none of their own. */
static const char *node_name(const struct record *gpu)
{
    if (!gpu) return "";
    return gpu->model == MI210 || gpu->model == MI250X ? "aldebaran" : "ip discovery";
}

static void list_node(struct listing *l, struct place at)
{
    add(l, PLAIN, "gpu_id", "%d\n", gpu_id(at));
    add(l, PLAIN, "name", "%s\n", node_name(at.gpu));
    struct node *properties = add_node(l, PLAIN, "properties");
    if (properties) write_properties(properties, at);
    add_folder(l, "mem_banks", list_memory_banks, at);
    add_folder(l, "io_links", at.gpu ? list_links : NULL, at);
    add_folder(l, "p2p_links", NULL, at);
    add_folder(l, "caches", NULL, at);
}

static void list_nodes(struct listing *l, struct place at)
{
    for (at.number = 0; at.number < CPU_NODES; at.number++) add_folder(l, NAME("%d", at.number), list_node, at);
    EACH_DEVICE(at) {
        add_folder(l, NAME("%d", at.number), list_node, at);
        at.number++;
    }
}

static void list_topology(struct listing *l, struct place at)
{
    add(l, PLAIN, "generation_id", "%.0f\n", 1 + state_driver(at.now)->totals[GENERATION]);
    add(l, PLAIN, "system_properties", "platform_oem 0\nplatform_id 0\nplatform_rev 0\n");
    add_folder(l, "nodes", list_nodes, at);
}

/* ---- Processes. The place's number is the pid. ---- */

static void add_memory(struct listing *l, struct place at, enum signal s)
{
    EACH_DEVICE(at) {
        struct node *file = add_node(l, PLAIN, NAME("vram_%d", gpu_id(at)));
        if (!file) continue;
        const struct record *process = state_find(PROC, at.gpu->gpu, at.number, at.now);
        append(file, "%.0f\n", process && process->slot == at.slot ? MIB * signal_at(process, s, at.now) : 0);
        file->at = at;
    }
}

static void list_context(struct listing *l, struct place at) { add_memory(l, at, CONTEXT_MEM); }

static bool has_second_context(struct place at)
{
    EACH(process, PROC, at.now)
        if (process->id == at.number && signal_at(process, CONTEXT_MEM, at.now)) return true;
    return false;
}

static void list_statistics(struct listing *l, struct place at)
{
    (void)at;
    add(l, PLAIN, "cu_occupancy", "0\n");
    add(l, PLAIN, "evicted_ms", "0\n");
}

static void list_process(struct listing *l, struct place at)
{
    add(l, PLAIN, "pasid", "0\n");
    add_folder(l, "queues", NULL, at);
    add_memory(l, at, MEM);
    if (has_second_context(at)) add_folder(l, "context_1", list_context, at);
    EACH_DEVICE(at) {
        add(l, PLAIN, NAME("sdma_%d", gpu_id(at)), "0\n");
        add_folder(l, NAME("stats_%d", gpu_id(at)), list_statistics, at);
    }
}

/* A process has a record for each GPU that it uses, but only one folder. */
static bool is_first_of_its_pid(const struct record *process, micros t)
{
    EACH(other, PROC, t)
        if (other->id == process->id) return other == process;
    return false;
}

static void list_processes(struct listing *l, struct place at)
{
    EACH(process, PROC, at.now) {
        at.number = process->id;
        if (is_first_of_its_pid(process, at.now)) add_folder(l, NAME("%d", at.number), list_process, at);
    }
}

void list_kfd(struct listing *l, struct place at)
{
    add_folder(l, "proc", list_processes, at);
    add_folder(l, "topology", list_topology, at);
}
