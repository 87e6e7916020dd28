/*
 * soak SECONDS [delayed]: workers connect to each other at random and exchange checked traffic, while half of them are
 * killed, restarted, stopped and continued. The other half live throughout. Their memory and descriptors must stay
 * flat, and their sessions with each other must go on while the rest are stopped.
 *
 * `delayed` is for a path that delays or reorders packets.
 */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "soak/worker.h"

/* Rings come and go, but they are shared memory, which is not counted here. Allocators keep a little. */
enum { SPARE_KIB = 2048, SPARE_DESCRIPTORS = 8 * WORKERS, WARM_UP_SECONDS = 20 };

/* More than the survivors can have had under way. */
enum { STEPS_DURING_STOP = 100 };

static pid_t workers[WORKERS];
struct tally *tally;
bool path_delays_packets;

static void start_worker(int index)
{
    fflush(stdout);
    workers[index] = fork();
    CHECK(workers[index] >= 0);
    if (workers[index] == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        worker_run(index);
    }
}

static void kill_worker(int index)
{
    int status;
    CHECK_OK(kill(workers[index], SIGKILL));
    CHECK_EQUAL(waitpid(workers[index], &status, 0), workers[index]);
    CHECK_EQUAL(status, SIGKILL);
}

struct usage {
    long kib, descriptors;
};

static struct usage usage_of(pid_t pid)
{
    struct usage usage = {0};
    char text[128];

    snprintf(text, sizeof text, "/proc/%d/fd", pid);
    DIR *folder = MUST(opendir(text));
    while (readdir(folder))
        usage.descriptors++;
    closedir(folder);
    snprintf(text, sizeof text, "/proc/%d/status", pid);
    FILE *file = MUST(fopen(text, "r"));
    while (fgets(text, sizeof text, file))
        if (!strncmp(text, "RssAnon:", 8))
            usage.kib = strtol(text + 8, NULL, 10);
    fclose(file);
    return usage;
}

/* The workers from `first` on stay stopped until the survivors have shown that they do not wait for them. */
static void stop_workers(int first)
{
    for (int i = first; i < WORKERS; i++)
        CHECK_OK(kill(workers[i], SIGSTOP));
    usleep(random() % 1000000);
    unsigned long wanted = tally->steady_steps + STEPS_DURING_STOP;
    for (double deadline = now() + TIMEOUT_SECONDS; tally->steady_steps < wanted; usleep(1000))
        if (now() > deadline)
            FAIL("the survivors wait for workers that are stopped");
    for (int i = first; i < WORKERS; i++)
        CHECK_OK(kill(workers[i], SIGCONT));
    tally->stops++;
}

static void disturb(void)
{
    int victim = SURVIVORS + (int)(random() % (WORKERS - SURVIVORS)), status;

    usleep(random() % 600000);
    if (waitpid(-1, &status, WNOHANG))
        FAIL("a worker ended with wait status %#x", status);
    if (tally->stops && random() % 4) {
        kill_worker(victim);
        start_worker(victim);
        tally->kills++;
    } else {
        stop_workers(victim);
    }
}

int main(int argc, char **argv)
{
    struct usage warm[SURVIVORS];

    path_delays_packets = argc == 3 && !strcmp(argv[2], "delayed");
    CHECK(argc == 2 || path_delays_packets);
    double start = now(), seconds = strtod(argv[1], NULL);
    tally = mmap(NULL, sizeof *tally, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < WORKERS; i++)
        start_worker(i);
    while ((now() < start + seconds / 2 && now() < start + WARM_UP_SECONDS) || tally->sessions < WORKERS * THREADS ||
           !tally->broken_sessions)
        disturb();
    for (int i = 0; i < SURVIVORS; i++)
        warm[i] = usage_of(workers[i]);
    while (now() < start + seconds)
        disturb();

    printf("%lu sessions, %lu more cut off by %lu kills; %lu resets, %lu stops; %lu requests, %lu MB\n",
           tally->sessions, tally->broken_sessions, tally->kills, tally->resets, tally->stops, tally->requests,
           tally->bytes / 1000000);
    for (int i = 0; i < SURVIVORS; i++) {
        struct usage last = usage_of(workers[i]);
        printf("worker %d: %ld to %ld KiB, %ld to %ld descriptors\n", i, warm[i].kib, last.kib, warm[i].descriptors,
               last.descriptors);
        CHECK(last.descriptors <= warm[i].descriptors + SPARE_DESCRIPTORS);
#ifndef __SANITIZE_THREAD__ /* which keeps a history of its own */
        CHECK(last.kib <= warm[i].kib + SPARE_KIB);
#endif
    }
    tally->is_over = true;
    for (int i = 0; i < WORKERS; i++)
        kill_worker(i);
    return 0;
}
