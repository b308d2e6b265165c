/* The tree is never stored. Each folder is a function that names its entries as they are at one
 * instant, and both a look-up and a listing run those functions. */
#pragma once
#include "state.h"

#include <stdio.h>

enum { PAGE = 4096 };

/* What a folder or a file is about. A member that does not apply is 0. */
struct place { micros now; const struct record *gpu; int slot, number; };

struct listing;
typedef void lister(struct listing *l, struct place at);

/* A SENSOR is a file whose read reaches the hardware. It wakes a sleeping card, and fails in a reset. */
enum node_type { FOLDER, LINK, PLAIN, SENSOR };

struct node {
    enum node_type type;
    struct place at;
    lister *list; /* It is NULL for an empty folder. */
    int error; /* A read of the file fails with this. */
    size_t size;
    char content[PAGE];
};

/* ---- For the server, which must hold the state ---- */

bool tree_find(const char *path, micros now, struct node *out);
void tree_list(const struct node *folder, void each(void *context, const char *name, enum node_type), void *context);

/* ---- For the folders ---- */

#define PRINTS(n) __attribute__((format(printf, n, n + 1)))
#define NAME(...) format_name((char[64]){0}, __VA_ARGS__)
PRINTS(2) const char *format_name(char out[64], const char *format, ...);

/* Returns the node to fill in, or NULL if no one wants this entry's content. */
struct node *add_node(struct listing *l, enum node_type type, const char *name);
PRINTS(2) void append(struct node *node, const char *format, ...);

void add_folder(struct listing *l, const char *name, lister *list, struct place at);
PRINTS(4) void add(struct listing *l, enum node_type type, const char *name, const char *format, ...);

/* Steps through the cards that the driver has, and sets `at.gpu` to each. */
#define EACH_CARD(at) \
    for ((at).gpu = NULL; driver_is_loaded((at).now) && ((at).gpu = state_next((at).gpu, GPU, (at).now));)
bool driver_is_loaded(micros t);

/* ---- The folders that one file defines and another names ---- */

#define PCI_ROOT "devices/pci0000:00"

/* These parts of the real /sys are mounted on empty folders of the tree. The list ends with NULL. */
extern const char *const real_folders[];

lister list_root;
lister list_pci_root, list_pci_bus;
lister list_card, list_hwmon_class;
lister list_card_drm, list_platform, list_drm_class;
lister list_kfd;

/* The BMC's display adapter is card0, unless the script gives that number to a GPU. */
#define BMC_ADDRESS "0000:03:00.0"
bool bmc_is_card0(micros t);
