/* guest CASE [ARGUMENT]: things that programs do around their verbs calls, and that the preload must not disturb. */
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support/peer.h"

#define PORT_PATH "/sys/class/infiniband/uroce0/ports/1"

/* Public, but in no installed header. */
int ibv_read_sysfs_file(const char *directory, const char *file, char *text, size_t size);

enum { SIZE = 100000 };

/* One end of a connection to a forked peer. The parent sends. */
struct end {
    pid_t child;
    int peer;
    struct adapter adapter;
    struct ibv_mr *mr;
    struct ibv_cq *cq;
    struct ibv_qp *qp;
    uint64_t messages;
};

static struct end connect_ends(void)
{
    struct end end = {0};
    end.peer = peer_fork(&end.child);
    end.adapter = adapter_open(0);
    end.mr = region_new(end.adapter.pd, SIZE, FULL_ACCESS);
    end.cq = MUST(ibv_create_cq(end.adapter.context, 4, NULL, NULL, 0));
    end.qp = qp_new(end.adapter.pd, IBV_QPT_RC, end.cq, 2);
    peer_connect(end.peer, &end.adapter, end.qp);
    return end;
}

/* With `passive` the receiver makes no call until the send is complete, so the background thread does its work. */
static void move_message(struct end *end, bool passive)
{
    uint64_t id = ++end->messages;
    struct ibv_sge sge = region_sge(end->mr, 0, SIZE);
    if (end->child)
        pattern_fill(end->mr->addr, SIZE, id);
    else
        CHECK_OK(post_receive(end->qp, id, sge));
    peer_barrier(end->peer);
    if (end->child) {
        CHECK_OK(post_request(end->qp, make_request(IBV_WR_SEND, id, &sge, 0, 0)));
        EXPECT_COMPLETION(end->cq, id, IBV_WC_SUCCESS);
    }
    if (passive)
        peer_barrier(end->peer);
    if (!end->child)
        EXPECT_COMPLETION(end->cq, id, IBV_WC_SUCCESS);
    CHECK_PATTERN(end->mr->addr, SIZE, id);
}

static void finish(struct end *end)
{
    CHECK_OK(ibv_destroy_qp(end->qp));
    CHECK_OK(ibv_destroy_cq(end->cq));
    region_free(end->mr);
    adapter_close(&end->adapter);
    if (end->child)
        peer_join(end->child);
}

static void plain(const char *unused)
{
    struct end end = connect_ends();
    for (int i = 0; i < 6; i++)
        move_message(&end, i % 2);
    finish(&end);
}

static void close_everything(const char *unused)
{
    struct end end = connect_ends();
    move_message(&end, true);
    int first = end.peer + 16;
    for (int way = 0; way < 3; way++) {
        CHECK_EQUAL(dup2(STDIN_FILENO, first), first);
        int high = fcntl(STDIN_FILENO, F_DUPFD, 1000);
        if (way == 0)
            closefrom(first);
        else if (way == 1)
            CHECK_OK(close_range(first, ~0U, 0));
        else
            for (int fd = first; fd <= high; fd++)
                close(fd);
        CHECK(high > 0 && fcntl(first, F_GETFD) < 0 && fcntl(high, F_GETFD) < 0);
        move_message(&end, true);
    }
    for (int fd = first; fd < 1000; fd++)
        CHECK(dup2(STDIN_FILENO, fd) == fd || errno == EBUSY);
    move_message(&end, true);
    finish(&end);
}

/* The receiver leaves as soon as it has its completion, and the sender must still get its own. */
static void leave(const char *way)
{
    struct end end = connect_ends();
    move_message(&end, false);
    if (end.child) {
        finish(&end);
        return;
    }
    if (strcmp(way, "_exit") == 0)
        _exit(0);
    if (strcmp(way, "quick_exit") == 0)
        quick_exit(0);
    if (strcmp(way, "execlp") == 0)
        execlp("test", "test", "a", "=", "a", NULL);
    if (strcmp(way, "execle") == 0)
        execle("/bin/sh", "sh", "-c", "exit ${GIVEN-1}", NULL, (char *[]){"GIVEN=0", NULL});
    CHECK_OK(strcmp(way, "exit"));
}

static pid_t spawn_with_vfork(void)
{
    pid_t child = vfork();
    if (child == 0) {
        closefrom(3);
        execl("/bin/true", "true", NULL);
        _exit(1);
    }
    return child;
}

static void spawn(const char *unused)
{
    struct end end = connect_ends();
    peer_join(spawn_with_vfork());
    move_message(&end, true);
    finish(&end);
}

static sigjmp_buf recovery;

static void recover(int number)
{
    siglongjmp(recovery, number);
}

static void touch_forbidden_page(void)
{
    *(volatile char *)mmap(NULL, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) = 1;
}

static void expect_own_handler(void)
{
    struct sigaction current;
    CHECK_OK(sigaction(SIGSEGV, NULL, &current));
    CHECK(current.sa_handler == recover);
    if (sigsetjmp(recovery, true))
        return;
    touch_forbidden_page();
    FAIL("the fault was swallowed");
}

/* The handler is set "before" or "after" the device starts. It gets the program's faults, and not the device's. */
static void handle_faults(const char *when)
{
    if (strcmp(when, "before") == 0)
        signal(SIGSEGV, recover);
    struct end end = connect_ends();
    move_message(&end, true);
    if (strcmp(when, "after") == 0)
        CHECK(signal(SIGSEGV, recover) != SIG_ERR);
    expect_own_handler();

    if (end.child) {
        if (sigsetjmp(recovery, true))
            FAIL("the device's fault reached the program's handler");
        CHECK_OK(mprotect(end.mr->addr, SIZE, PROT_NONE));
        struct ibv_sge sge = region_sge(end.mr, 0, SIZE);
        CHECK_OK(post_request(end.qp, make_request(IBV_WR_SEND, 9, &sge, 0, 0)));
        EXPECT_COMPLETION(end.cq, 9, IBV_WC_LOC_PROT_ERR);
    } else {
        CHECK_OK(post_receive(end.qp, 9, region_sge(end.mr, 0, SIZE)));
    }
    peer_barrier(end.peer);
    finish(&end);
}

static void crash(const char *unused)
{
    struct end end = connect_ends();
    move_message(&end, true);
    if (!end.child)
        return;
    peer_join(end.child);
    touch_forbidden_page();
}

static long long read_counter(int fd)
{
    char text[32] = "";
    CHECK(read(fd, text, sizeof text - 1) > 0 && lseek(fd, 0, SEEK_SET) == 0);
    return atoll(text);
}

/* Keeps the file open and rewinds it, as perftest does. */
static void count(const char *unused)
{
    struct end end = connect_ends();
    int fd = open(end.child ? PORT_PATH "/hw_counters/sent_bytes" : PORT_PATH "/hw_counters/rcvd_bytes", O_RDONLY);
    CHECK_EQUAL(read_counter(fd), 0);
    move_message(&end, true);
    CHECK(read_counter(fd) >= SIZE);
    finish(&end);
}

static void browse(const char *unused)
{
    struct dirent **names;
    CHECK_EQUAL(scandir(PORT_PATH "/gid_attrs", &names, NULL, alphasort), 4);
    CHECK_OK(strcmp(names[3]->d_name, "types"));

    glob_t found;
    CHECK_OK(glob("/sys/class/infiniband/*/ports/*/state", 0, NULL, &found));
    CHECK(found.gl_pathc == 1 && strcmp(found.gl_pathv[0], PORT_PATH "/state") == 0);

    char text[PATH_MAX];
    CHECK_OK(strcmp(MUST(realpath("//sys/./class/infiniband/uroce0/ports/../ports/1/", text)),
                    "/sys/devices/pci7572:00/7572:00:01.0/infiniband/uroce0/ports/1"));
    CHECK_OK(strcmp(MUST(realpath("/dev/infiniband/../null", NULL)), "/dev/null"));
    CHECK_EQUAL(ibv_read_sysfs_file(PORT_PATH, "link_layer", text, sizeof text), strlen("Ethernet"));

    struct stat by_name, by_descriptor;
    int port = dup(dirfd(MUST(opendir(PORT_PATH)))), state = openat(port, "gids/../state", O_RDONLY);
    CHECK_OK(stat(PORT_PATH "/state", &by_name) | fstat(state, &by_descriptor));
    CHECK(S_ISREG(by_name.st_mode) && by_name.st_ino == by_descriptor.st_ino);
    CHECK(write(state, "x", 1) < 0);
    CHECK(open(PORT_PATH "/state", O_WRONLY) < 0 && errno == EACCES);
    CHECK(open(PORT_PATH "/state/", O_RDONLY) < 0 && errno == ENOTDIR);
    CHECK(open(PORT_PATH "0", O_RDONLY) < 0 && errno == ENOENT);
    CHECK_OK(stat("/dev/infiniband/uverbs0", &by_name) | access("/dev/infiniband/uverbs0", R_OK | W_OK));
    CHECK(S_ISCHR(by_name.st_mode));
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        void (*run)(const char *argument);
    } cases[] = {{"plain", plain}, {"close", close_everything}, {"leave", leave},
                 {"spawn", spawn}, {"faults", handle_faults},   {"crash", crash},
                 {"count", count}, {"browse", browse}};
    for (size_t i = 0; argc > 1 && i < LENGTH_OF(cases); i++)
        if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run(argv[2]);
            return 0;
        }
    FAIL("no such case");
}
