/* Answers the kernel's requests from the tree, and applies the script's faults to reads. */
#define _GNU_SOURCE
#define FUSE_USE_VERSION 312
#include "server.h"
#include "tree.h"

#include <errno.h>
#include <fuse.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define HANG_POLL (SECOND / 50)

/* Each read that hangs takes up a thread. */
enum { MAX_THREADS = 512 };

/* With `hang=2`, not even SIGKILL ends the read. */
enum { UNKILLABLE = 2 };

static const char *state_path;
static int log_file;

/* As in sysfs, a read at offset 0 makes the content, and later reads continue in it. */
struct open_file { bool is_read; size_t size; char content[PAGE]; };

micros time_of_state_file(void)
{
    struct statx file;
    if (statx(AT_FDCWD, state_path, 0, STATX_BTIME, &file) || !(file.stx_mask & STATX_BTIME)) return time_of_boot();
    return file.stx_btime.tv_sec * SECOND + file.stx_btime.tv_nsec / 1000;
}

static void log_path(const char *prefix, const char *path)
{
    if (log_file >= 0) dprintf(log_file, "%s/sys%s\n", prefix, path);
}

/* The node's place is not valid afterwards, as the state is no longer held. */
static int find(const char *path, struct node *node)
{
    state_acquire(state_path);
    bool found = tree_find(path, time_now(), node);
    state_release();
    return found ? 0 : -ENOENT;
}

/* ---- Names ---- */

static mode_t mode_of(enum node_type type)
{
    return type == FOLDER ? S_IFDIR | 0755 : type == LINK ? S_IFLNK | 0777 : S_IFREG | 0444;
}

static int on_getattr(const char *path, struct stat *out, struct fuse_file_info *info)
{
    struct node node = {.type = PLAIN};
    /* A file that is open can be examined even after its card has gone. */
    if (find(path, &node)) {
        if (!info) return -ENOENT;
        node.type = PLAIN;
    }
    *out = (struct stat){.st_mode = mode_of(node.type), .st_nlink = 1, .st_size = node.type >= PLAIN ? PAGE : 0};
    return 0;
}

static int on_readlink(const char *path, char *out, size_t room)
{
    struct node node;
    int error = find(path, &node);
    if (!error) snprintf(out, room, "%s", node.content);
    return error;
}

struct filler { fuse_fill_dir_t fill; void *buffer; };

static void fill_entry(void *context, const char *name, enum node_type type)
{
    struct filler *filler = context;
    filler->fill(filler->buffer, name, &(struct stat){.st_mode = mode_of(type)}, 0, 0);
}

static int on_readdir(const char *path, void *buffer, fuse_fill_dir_t fill, off_t offset, struct fuse_file_info *info,
    enum fuse_readdir_flags flags)
{
    (void)offset, (void)info, (void)flags;
    struct filler filler = {fill, buffer};
    struct node node;
    fill_entry(&filler, ".", FOLDER);
    fill_entry(&filler, "..", FOLDER);
    state_acquire(state_path);
    bool found = tree_find(path, time_now(), &node);
    if (found) tree_list(&node, fill_entry, &filler);
    state_release();
    return found ? 0 : -ENOENT;
}

static int on_opendir(const char *path, struct fuse_file_info *info)
{
    (void)info;
    struct node node;
    log_path("", path);
    return find(path, &node);
}

/* ---- Reads ---- */

struct fault { int error, delay_ms, hang; };

/* A fault that names no file affects only the files that reach the hardware. */
static struct fault faults_for(const char *path, const struct node *node)
{
    struct fault all = {0};
    EACH(f, FAULT, node->at.now) {
        if (f->gpu != ALL_GPUS && !(node->at.gpu && node->at.gpu->gpu == f->gpu)) continue;
        if (*f->call ? !strstr(strrchr(path, '/') + 1, f->call) : node->type != SENSOR) continue;
        all.error = all.error ?: f->error;
        all.delay_ms += f->delay_ms;
        if (f->hang > all.hang) all.hang = f->hang;
    }
    return all;
}

/* Makes the file's content as it is now, and returns what goes wrong with the read. */
static struct fault try_read(const char *path, struct node *node, bool *wakes)
{
    struct fault fault = {0};
    if (state_acquire(state_path) == STATE_WRONG) {
        fault.error = EIO;
    } else if (!tree_find(path, time_now(), node)) {
        fault.error = ENODEV;
    } else {
        bool is_asleep = node->type == SENSOR && node->at.gpu->suspended;
        *wakes |= is_asleep;
        fault = faults_for(path, node);
        fault.error = fault.error ?: is_asleep ? EPERM : node->error;
    }
    state_release();
    return fault;
}

/* The kernel keeps a killed process until its read is answered, so a waiting read has to check. */
static bool reader_was_killed(void)
{
    char line[256];
    unsigned long long pending = 0;
    FILE *status = fopen(NAME("/proc/%d/status", fuse_get_context()->pid), "re");
    while (status && fgets(line, sizeof line, status) && sscanf(line, "SigPnd: %llx", &pending) != 1) {}
    if (status) fclose(status);
    return pending >> (SIGKILL - 1) & 1;
}

static int read_node(const char *path, struct node *node)
{
    bool wakes = false;
    struct fault fault = try_read(path, node, &wakes);
    if (wakes) log_path("WAKE ", path);
    micros until = fault.delay_ms ? time_now() + fault.delay_ms * MILLISECOND : 0;
    for (micros left; (left = until - time_now()) > 0 || fault.hang; fault = try_read(path, node, &wakes)) {
        if (fault.hang != UNKILLABLE && reader_was_killed()) return EINTR;
        usleep(left > 0 && left < HANG_POLL ? left : HANG_POLL);
    }
    return fault.error;
}

static int on_open(const char *path, struct fuse_file_info *info)
{
    struct node node;
    log_path("", path);
    if (find(path, &node)) return -ENOENT;
    info->fh = (uintptr_t)calloc(1, sizeof(struct open_file));
    return info->fh ? 0 : -ENOMEM;
}

static int on_read(const char *path, char *out, size_t room, off_t offset, struct fuse_file_info *info)
{
    struct open_file *file = (struct open_file *)(uintptr_t)info->fh;
    if (!offset || !file->is_read) {
        struct node node;
        int error = path ? read_node(path, &node) : ENODEV;
        if (error) return -error;
        memcpy(file->content, node.content, node.size);
        file->size = node.size, file->is_read = true;
    }
    if ((size_t)offset >= file->size) return 0;
    size_t count = file->size - offset < room ? file->size - offset : room;
    memcpy(out, file->content + offset, count);
    return count;
}

static int on_release(const char *path, struct fuse_file_info *info)
{
    (void)path;
    free((void *)(uintptr_t)info->fh);
    return 0;
}

/* ---- The session ---- */

/* The kernel may remember that a name exists, because every use of the name asks again. */
static void *on_init(struct fuse_conn_info *connection, struct fuse_config *config)
{
    connection->want &= ~(FUSE_CAP_READDIRPLUS | FUSE_CAP_READDIRPLUS_AUTO);
    config->entry_timeout = DAY / SECOND;
    config->attr_timeout = config->negative_timeout = 0;
    config->direct_io = 1;
    return NULL;
}

int serve(int device, const char *path, int log)
{
    static const struct fuse_operations operations = {
        .init = on_init, .getattr = on_getattr, .readlink = on_readlink, .opendir = on_opendir,
        .readdir = on_readdir, .open = on_open, .read = on_read, .release = on_release,
    };
    state_path = path, log_file = log;
    struct fuse_args arguments = FUSE_ARGS_INIT(1, (char *[]){"amd-standin"});
    struct fuse *fuse = fuse_new(&arguments, &operations, sizeof operations, NULL);
    if (!fuse || fuse_mount(fuse, NAME("/dev/fd/%d", device))) return EXIT_FAILURE;
    struct fuse_loop_config *threads = fuse_loop_cfg_create();
    fuse_loop_cfg_set_max_threads(threads, MAX_THREADS);
    return fuse_loop_mt(fuse, threads) ? EXIT_FAILURE : EXIT_SUCCESS;
}
