/* Finds a path in the tree, and lists a folder. */
#define _GNU_SOURCE
#include "tree.h"

#include <stdarg.h>
#include <string.h>

/* A look-up sets `wanted` and `node`. A listing sets `each` and `context`. */
struct listing {
    struct place at;
    const char *wanted;
    struct node *node;
    bool found;
    void (*each)(void *context, const char *name, enum node_type);
    void *context;
};

bool tree_find(const char *path, micros now, struct node *out)
{
    *out = (struct node){.type = FOLDER, .at.now = now, .list = list_root};
    char *rest = strdupa(path);
    for (const char *name; (name = strsep(&rest, "/"));) {
        if (!*name) continue;
        struct listing l = {.at = out->at, .wanted = name, .node = out};
        if (out->list) out->list(&l, l.at);
        if (!l.found) return false;
    }
    return true;
}

void tree_list(const struct node *folder, void each(void *context, const char *name, enum node_type), void *context)
{
    struct listing l = {.at = folder->at, .each = each, .context = context};
    if (folder->list) folder->list(&l, l.at);
}

struct node *add_node(struct listing *l, enum node_type type, const char *name)
{
    if (l->each) l->each(l->context, name, type);
    if (l->each || l->found || strcmp(name, l->wanted)) return NULL;
    l->found = true;
    *l->node = (struct node){.type = type, .at = l->at};
    return l->node;
}

static void append_list(struct node *node, const char *format, va_list values)
{
    if (!node) return;
    vsnprintf(node->content + node->size, PAGE - node->size, format, values);
    node->size = strlen(node->content);
}

void append(struct node *node, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    append_list(node, format, values);
    va_end(values);
}

void add(struct listing *l, enum node_type type, const char *name, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    append_list(add_node(l, type, name), format, values);
    va_end(values);
}

void add_folder(struct listing *l, const char *name, lister *list, struct place at)
{
    struct node *node = add_node(l, FOLDER, name);
    if (node) node->list = list, node->at = at;
}

const char *format_name(char out[64], const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vsnprintf(out, 64, format, values);
    va_end(values);
    return out;
}
