/* The DRM nodes. Those of slot 0 belong to the card's PCI device. An MI300 has seven more pairs on
 * platform devices, for its other partitions, and they exist in every partition mode. */
#include "card.h"
#include "tree.h"

enum { DRM_MAJOR = 226, SPARE_SLOTS = MAX_SLOTS - 1, FIRST_SPARE_CARD = 1 + MAX_GPUS };

bool bmc_is_card0(micros t)
{
    EACH(gpu, GPU, t)
        if (gpu->card == 0) return false;
    return true;
}

static int platform_number(struct place at) { return at.gpu->gpu * SPARE_SLOTS + at.slot - 1; }

/* The place of the BMC's adapter has no GPU. */
static int card_number(struct place at)
{
    if (!at.gpu) return 0;
    return at.slot ? FIRST_SPARE_CARD + platform_number(at) : at.gpu->card;
}

/* A spare slot gives way where the script has given its render minor to another card. */
static bool has_nodes(struct place at)
{
    if (at.slot < card_partitions(at.gpu)) return !at.slot || partition_is_shown(at.gpu, at.slot, at.now);
    int minor = at.gpu->render + at.slot;
    EACH(other, GPU, at.now)
        if (other->render > at.gpu->render && other->render <= minor) return false;
    return card_is_mi300(at.gpu);
}

static const char *device_name(char out[64], struct place at)
{
    if (at.slot) return format_name(out, "amdgpu_xcp_%d", platform_number(at));
    return format_name(out, "%s", at.gpu ? card_address(at.gpu).text : BMC_ADDRESS);
}

static void list_node(struct listing *l, struct place at)
{
    add(l, PLAIN, "dev", "%d:%d\n", DRM_MAJOR, at.number);
    add(l, LINK, "device", "../../../%s", device_name((char[64]){0}, at));
}

void list_card_drm(struct listing *l, struct place at)
{
    at.number = card_number(at);
    add_folder(l, NAME("card%d", at.number), list_node, at);
    if (!at.gpu) return;
    at.number = at.gpu->render + at.slot;
    add_folder(l, NAME("renderD%d", at.number), list_node, at);
}

static void list_platform_device(struct listing *l, struct place at)
{
    add_folder(l, "drm", list_card_drm, at);
    add(l, PLAIN, "uevent", "MODALIAS=platform:%s\n", device_name((char[64]){0}, at));
}

void list_platform(struct listing *l, struct place at)
{
    EACH_CARD(at)
        for (at.slot = 1; at.slot < MAX_SLOTS; at.slot++)
            if (has_nodes(at)) add_folder(l, device_name((char[64]){0}, at), list_platform_device, at);
}

static void add_class_link(struct listing *l, const char *name, struct place at)
{
    const char *parent = at.slot ? "devices/platform" : PCI_ROOT;
    struct node *link = add_node(l, LINK, name);
    if (link) append(link, "../../%s/%s/drm/%s", parent, device_name((char[64]){0}, at), name);
}

void list_drm_class(struct listing *l, struct place at)
{
    add(l, PLAIN, "version", "drm 1.1.0 20060810\n");
    if (bmc_is_card0(at.now)) add_class_link(l, "card0", at);
    EACH_CARD(at)
        for (at.slot = 0; at.slot < MAX_SLOTS; at.slot++) {
            if (!has_nodes(at)) continue;
            add_class_link(l, NAME("card%d", card_number(at)), at);
            add_class_link(l, NAME("renderD%d", at.gpu->render + at.slot), at);
        }
}
