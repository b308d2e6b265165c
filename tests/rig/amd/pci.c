/* The PCI bus: what each device shows whether or not it has a driver. */
#include "card.h"
#include "tree.h"

enum { FIRST_NVIDIA_BUS = 0xa0 };

static void add_identity(struct listing *l, int vendor, int device, int class)
{
    add(l, PLAIN, "vendor", "0x%04x\n", vendor);
    add(l, PLAIN, "device", "0x%04x\n", device);
    add(l, PLAIN, "subsystem_vendor", "0x%04x\n", vendor);
    add(l, PLAIN, "subsystem_device", "0x%04x\n", device);
    add(l, PLAIN, "class", "0x%06x\n", class);
    add(l, PLAIN, "revision", "0x00\n");
    add(l, PLAIN, "numa_node", "0\n");
    add(l, LINK, "subsystem", "../../../bus/pci");
}

static void list_power(struct listing *l, struct place at)
{
    add(l, PLAIN, "runtime_status", at.gpu->suspended ? "suspended\n" : "active\n");
}

static void list_amd(struct listing *l, struct place at)
{
    const struct model *model = card_model(at.gpu);
    bool loaded = driver_is_loaded(at.now);
    add_identity(l, AMD_VENDOR, model->device, model->class);
    add(l, PLAIN, "uevent", "%sPCI_CLASS=%X\nPCI_ID=%04X:%04X\nPCI_SLOT_NAME=%s\n", loaded ? "DRIVER=amdgpu\n" : "",
        model->class, AMD_VENDOR, model->device, card_address(at.gpu).text);
    add_folder(l, "power", list_power, at);
    if (!loaded) return;
    add(l, LINK, "driver", "../../../bus/pci/drivers/amdgpu");
    list_card(l, at);
}

static void list_nvidia(struct listing *l, struct place at)
{
    (void)at;
    add_identity(l, 0x10de, 0x2330, 0x030200);
    add(l, LINK, "driver", "../../../bus/pci/drivers/nvidia");
}

static void list_bmc(struct listing *l, struct place at)
{
    add_identity(l, 0x1a03, 0x2000, 0x030000);
    if (bmc_is_card0(at.now)) add_folder(l, "drm", list_card_drm, at);
}

static int nvidia_count(micros t) { return state_driver(t) ? state_driver(t)->nvidia : 0; }

/* A device is a folder under /sys/devices, and a link to that folder on the bus. */
static void add_device(struct listing *l, enum node_type type, const char *address, lister *list, struct place at)
{
    if (type == LINK) add(l, LINK, address, "../../../" PCI_ROOT "/%s", address);
    else add_folder(l, address, list, at);
}

static void add_devices(struct listing *l, enum node_type type, struct place at)
{
    add_device(l, type, BMC_ADDRESS, list_bmc, at);
    for (int i = 0; i < nvidia_count(at.now); i++)
        add_device(l, type, NAME("0000:%02x:00.0", FIRST_NVIDIA_BUS + i), list_nvidia, at);
    while ((at.gpu = state_next(at.gpu, GPU, at.now))) add_device(l, type, card_address(at.gpu).text, list_amd, at);
}

void list_pci_root(struct listing *l, struct place at) { add_devices(l, FOLDER, at); }
static void list_device_links(struct listing *l, struct place at) { add_devices(l, LINK, at); }

static void list_amdgpu_driver(struct listing *l, struct place at)
{
    add(l, LINK, "module", "../../../../module/amdgpu");
    EACH_CARD(at) {
        struct address address = card_address(at.gpu);
        add(l, LINK, address.text, "../../../../" PCI_ROOT "/%s", address.text);
    }
}

static void list_drivers(struct listing *l, struct place at)
{
    if (driver_is_loaded(at.now)) add_folder(l, "amdgpu", list_amdgpu_driver, at);
    if (nvidia_count(at.now)) add_folder(l, "nvidia", NULL, at);
}

void list_pci_bus(struct listing *l, struct place at)
{
    add_folder(l, "devices", list_device_links, at);
    add_folder(l, "drivers", list_drivers, at);
}
