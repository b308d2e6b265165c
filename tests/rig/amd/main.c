/* Usage: amd-standin STATE COMMAND... Becomes COMMAND, in a new mount namespace with the tree over /sys.
 *
 * The server stays in the old namespace. When the last process leaves the new one, the kernel drops
 * the mount, and that ends the server. */
#define _GNU_SOURCE
#include "server.h"
#include "tree.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mount.h>
#include <sys/wait.h>
#include <unistd.h>

/* These are the exit codes that `env` uses. */
enum { FAILED = 125, NO_COMMAND = 127 };
enum { MAX_REAL_FOLDERS = 16 };

static int must(int result, const char *action)
{
    if (result < 0) err(FAILED, "cannot %s", action);
    return result;
}

/* The server keeps only stderr, so that it holds none of the caller's locks or other pipes. */
static int run_server(int device, int mounted, const char *state)
{
    char byte;
    if (read(mounted, &byte, 1) != 1) return FAILED;
    setsid();
    must(dup2(device, STDIN_FILENO), "move /dev/fuse");
    must(dup2(open("/dev/null", O_WRONLY), STDOUT_FILENO), "open /dev/null");
    closefrom(STDERR_FILENO + 1);
    const char *log_path = getenv("AMD_STANDIN_LOG");
    int log = log_path ? must(open(log_path, O_WRONLY | O_CREAT | O_APPEND, 0644), "open AMD_STANDIN_LOG") : -1;
    return serve(dup(STDIN_FILENO), state, log);
}

/* The server is an orphan, so COMMAND has no child that it does not know of. It waits for a byte on
 * the pipe that this returns, because /dev/fuse cannot be read before it is mounted. */
static int start_server(int device, const char *state)
{
    int mounted[2];
    must(pipe2(mounted, O_CLOEXEC), "make a pipe");
    pid_t child = must(fork(), "fork");
    if (!child) {
        close(mounted[1]);
        _exit(must(fork(), "fork") ? 0 : run_server(device, mounted[0], state));
    }
    waitpid(child, NULL, 0);
    return mounted[1];
}

static void replace_sys(int device, int mounted)
{
    must(unshare(CLONE_NEWNS), "make a mount namespace");
    must(mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL), "make the mounts private");

    int real[MAX_REAL_FOLDERS];
    for (int i = 0; real_folders[i]; i++)
        real[i] = open_tree(AT_FDCWD, NAME("/sys/%s", real_folders[i]), OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_RECURSIVE);
    /* This keeps the cgroups from showing twice in /proc/mounts. It does no harm if it fails. */
    umount2("/sys", MNT_DETACH);

    const char *options = NAME("fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other", device);
    must(mount("amd-standin", "/sys", "fuse", MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOATIME, options), "mount /sys");
    must(write(mounted, "", 1), "start the server");
    /* If the server dies, requests must fail and not wait, so only the server may hold the device. */
    close(device);

    for (int i = 0; real_folders[i]; i++)
        if (real[i] >= 0)
            must(move_mount(real[i], "", AT_FDCWD, NAME("/sys/%s", real_folders[i]), MOVE_MOUNT_F_EMPTY_PATH),
                "mount a part of the real /sys");
}

int main(int count, char **arguments)
{
    if (count < 3) errx(FAILED, "usage: amd-standin STATE COMMAND...");
    int device = must(open("/dev/fuse", O_RDWR | O_CLOEXEC), "open /dev/fuse");
    replace_sys(device, start_server(device, arguments[1]));

    char **command = arguments + 2;
    execvp(*command, command);
    /* Tests empty the PATH. */
    if (errno == ENOENT) execv(NAME("/usr/bin/%s", *command), command);
    err(NO_COMMAND, "cannot run %s", *command);
}
