/* The top of /sys. */
#include "tree.h"

const char *const real_folders[] = {"bus/cpu", "bus/node", "devices/system", "firmware", "fs", "kernel", NULL};

bool driver_is_loaded(micros t)
{
    const struct record *driver = state_driver(t);
    return driver && driver->loaded;
}

static void list_buses(struct listing *l, struct place at)
{
    add_folder(l, "cpu", NULL, at);
    add_folder(l, "node", NULL, at);
    add_folder(l, "pci", list_pci_bus, at);
}

static void list_kfd_class(struct listing *l, struct place at)
{
    (void)at;
    add(l, LINK, "kfd", "../../devices/virtual/kfd/kfd");
}

static void list_classes(struct listing *l, struct place at)
{
    add_folder(l, "drm", list_drm_class, at);
    add_folder(l, "hwmon", list_hwmon_class, at);
    if (driver_is_loaded(at.now)) add_folder(l, "kfd", list_kfd_class, at);
    /* amd-smi fails without these two. */
    add_folder(l, "net", NULL, at);
    add_folder(l, "scsi_host", NULL, at);
}

static void list_kfd_devices(struct listing *l, struct place at) { add_folder(l, "kfd", list_kfd, at); }

static void list_virtual(struct listing *l, struct place at)
{
    if (driver_is_loaded(at.now)) add_folder(l, "kfd", list_kfd_devices, at);
}

static void list_devices(struct listing *l, struct place at)
{
    add_folder(l, "pci0000:00", list_pci_root, at);
    add_folder(l, "platform", list_platform, at);
    add_folder(l, "system", NULL, at);
    add_folder(l, "virtual", list_virtual, at);
}

static void list_amdgpu_module(struct listing *l, struct place at)
{
    const char *version = state_driver(at.now)->version;
    add(l, PLAIN, "initstate", "live\n");
    if (*version) add(l, PLAIN, "version", "%s\n", version);
}

static void list_modules(struct listing *l, struct place at)
{
    if (driver_is_loaded(at.now)) add_folder(l, "amdgpu", list_amdgpu_module, at);
}

void list_root(struct listing *l, struct place at)
{
    add_folder(l, "bus", list_buses, at);
    add_folder(l, "class", list_classes, at);
    add_folder(l, "devices", list_devices, at);
    add_folder(l, "firmware", NULL, at);
    add_folder(l, "fs", NULL, at);
    add_folder(l, "kernel", NULL, at);
    add_folder(l, "module", list_modules, at);
}
