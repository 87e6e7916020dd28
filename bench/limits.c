/* What this machine allows a software RDMA device, with no protocol in the way.
 * Prints one "name value unit" line per probe; name probes as arguments to run only those.
 * Two processes, pinned to CPUs 0 and 1, on loopback. */
#include <arpa/inet.h>
#include <isa-l/crc.h>
#include <libdeflate.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MESSAGE = 1 << 20, BTH = 12, ICRC = 4, CHUNK = 32 << 10, CHUNKS = 16, WINDOW = 1 << 20 };
static const double SECONDS = 0.5;

static struct shared {
    _Alignas(128) atomic_ulong sent;
    _Alignas(128) atomic_ulong received;
    _Alignas(4096) char ring[CHUNKS][CHUNK];
} * sh;
static _Alignas(4096) unsigned char src[MESSAGE], dst[MESSAGE];
static volatile uint32_t sink;
static int fds[2];

static void must(int ok, const char *what)
{
    if (!ok) {
        perror(what);
        exit(1);
    }
}

static double now(void)
{
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec / 1e9;
}

static void pin(int cpu)
{
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    must(!sched_setaffinity(0, sizeof set, &set), "sched_setaffinity");
}

static pid_t spawn(void (*peer)(size_t), size_t arg)
{
    sh->sent = sh->received = 0;
    pid_t pid = fork();
    must(pid >= 0, "fork");
    if (pid)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin(1);
    peer(arg);
    _exit(0);
}

static void reap(pid_t pid)
{
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
}

static struct sockaddr_in bind_loopback(int fd)
{
    struct sockaddr_in a = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    must(!bind(fd, (void *)&a, sizeof a), "bind");
    getsockname(fd, (void *)&a, &(socklen_t){sizeof a});
    return a;
}

static void socket_pair(int type)
{
    for (int i = 0; i < 2; i++)
        fds[i] = socket(AF_INET, type, 0);
    struct sockaddr_in a = bind_loopback(fds[0]), b = bind_loopback(fds[1]);
    if (type == SOCK_STREAM)
        must(!listen(fds[1], 1), "listen");
    must(!connect(fds[0], (void *)&b, sizeof b), "connect");
    if (type == SOCK_STREAM) {
        fds[1] = accept(fds[1], NULL, NULL);
        for (int i = 0; i < 2; i++)
            setsockopt(fds[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    } else {
        must(!connect(fds[1], (void *)&a, sizeof a), "connect");
        setsockopt(fds[1], SOL_SOCKET, SO_RCVBUF, &(int){4 * WINDOW}, sizeof(int));
    }
}

/* Evaluates BODY for SECONDS and yields the runs per second. */
#define RATE(BODY)                                                                                                     \
    ({                                                                                                                 \
        double t0 = now(), t;                                                                                          \
        long runs = 0;                                                                                                 \
        do {                                                                                                           \
            for (int k = 0; k < 16; k++) {                                                                             \
                BODY;                                                                                                  \
            }                                                                                                          \
            runs += 16;                                                                                                \
        } while ((t = now() - t0) < SECONDS);                                                                          \
        runs / t;                                                                                                      \
    })

static double copy_bw(size_t n)
{
    return RATE(memcpy(dst, src, n); __asm__ volatile("" ::: "memory")) * n / 1e9;
}
static double crc_isal_bw(size_t n)
{
    return RATE(sink = crc32_gzip_refl(0, src, n)) * n / 1e9;
}
static double crc_libdeflate_bw(size_t n)
{
    return RATE(sink = libdeflate_crc32(0, src, n)) * n / 1e9;
}

/* How long a cache line takes from one core to the other. It is brief, so that it can run beside every sample, and
 * takes the best of its batches, so that an interruption does not count. */
static void shm_echo(size_t unused)
{
    for (unsigned long next = 1;; next += 2) {
        while (sh->sent != next) {
        }
        atomic_store_explicit(&sh->sent, next + 1, memory_order_release);
    }
}
static double shm_lat(size_t unused)
{
    enum { BATCHES = 20, EXCHANGES = 500 };
    pid_t p = spawn(shm_echo, 0);
    double best = SECONDS;
    for (unsigned long batch = 0, next = 1; batch < BATCHES; batch++) {
        double start = now();
        for (int i = 0; i < EXCHANGES; i++, next += 2) {
            atomic_store_explicit(&sh->sent, next, memory_order_release);
            while (sh->sent == next) {
            }
        }
        double took = now() - start;
        best = MIN(took, best);
    }
    reap(p);
    return best * 1e6 / EXCHANGES / 2;
}

static void ring_drain(size_t unused)
{
    for (unsigned long i = 0;; sh->received = ++i) {
        while (sh->sent == i) {
        }
        memcpy(dst + i * CHUNK % MESSAGE, sh->ring[i % CHUNKS], CHUNK);
    }
}
static double ring_bw(size_t unused)
{
    pid_t p = spawn(ring_drain, 0);
    unsigned long i = 0;
    double r =
        RATE(while (i - sh->received == CHUNKS) {} memcpy(sh->ring[i % CHUNKS], src + i * CHUNK % MESSAGE, CHUNK);
             sh->sent = ++i);
    reap(p);
    return r * CHUNK / 1e9;
}

static void idle(size_t unused)
{
    pause();
}
static double cma_rate(size_t n)
{
    pid_t p = spawn(idle, 0);
    struct iovec from = {src, n}, to = {dst, n};
    double r = RATE(must(process_vm_writev(p, &from, 1, &to, 1, 0) == (ssize_t)n, "process_vm_writev"));
    reap(p);
    return r;
}
static double cma_lat(size_t n)
{
    return 1e6 / cma_rate(n);
}
static double cma_bw(size_t n)
{
    return cma_rate(n) * n / 1e9;
}

static void poll_recv(int fd)
{
    while (recv(fd, dst, 64, MSG_DONTWAIT) < 0) {
    }
}
static void socket_echo(size_t unused)
{
    for (;;) {
        poll_recv(fds[1]);
        send(fds[1], src, 24, 0);
    }
}
static double socket_lat(size_t type)
{
    socket_pair(type);
    pid_t p = spawn(socket_echo, 0);
    double r = RATE(send(fds[0], src, 24, 0); poll_recv(fds[0]));
    reap(p);
    return 1e6 / r / 2;
}

static void tcp_drain(size_t unused)
{
    while (recv(fds[1], dst, MESSAGE, MSG_WAITALL) > 0) {
    }
}
static double tcp_bw(size_t n)
{
    socket_pair(SOCK_STREAM);
    pid_t p = spawn(tcp_drain, 0);
    double r = RATE(send(fds[0], src, n, 0));
    reap(p);
    return r * n / 1e9;
}

/* RoCE-shaped datagrams: the sender frames and checksums each; the receiver checks and places it. */
static void udp_drain(size_t mtu)
{
    static unsigned char batch[1 << 16];
    for (unsigned long got = 0;; sh->received = got) {
        ssize_t n = recv(fds[1], batch, sizeof batch, MSG_DONTWAIT);
        for (ssize_t at = 0; at < n; at += BTH + mtu + ICRC, got += mtu) {
            sink = crc32_gzip_refl(0, batch + at, BTH + mtu);
            memcpy(dst + got % MESSAGE, batch + at + BTH, mtu);
        }
    }
}
static double udp_bw(size_t mtu, size_t packets)
{
    static unsigned char batch[1 << 16];
    size_t frame = BTH + mtu + ICRC, sent = 0;
    socket_pair(SOCK_DGRAM);
    must(!setsockopt(fds[0], SOL_UDP, UDP_SEGMENT, &(int){frame}, sizeof(int)), "UDP_SEGMENT");
    must(!setsockopt(fds[1], SOL_UDP, UDP_GRO, &(int){1}, sizeof(int)), "UDP_GRO");
    pid_t p = spawn(udp_drain, mtu);
    double r = RATE(
        while (sent - sh->received > WINDOW / 4) {} for (size_t i = 0; i < packets; i++, sent += mtu) {
            unsigned char *f = batch + i * frame;
            memcpy(f + BTH, src + sent % MESSAGE, mtu);
            uint32_t crc = crc32_gzip_refl(0, f, BTH + mtu);
            memcpy(f + BTH + mtu, &crc, ICRC);
        } send(fds[0], batch, packets * frame, 0));
    reap(p);
    return r * packets * mtu / 1e9;
}
static double udp_single_bw(size_t mtu)
{
    return udp_bw(mtu, 1);
}
static double udp_gso_bw(size_t mtu)
{
    return udp_bw(mtu, 65000 / (BTH + mtu + ICRC));
}

/* One-sided ping-pong: each application thread spins on memory, on the CPU its sleeping progress thread needs. */
static unsigned long slice_ns;
static void *place_writes(void *side)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } attr = {.size = sizeof attr, .runtime = slice_ns};
    if (slice_ns)
        syscall(SYS_sched_setattr, 0, &attr, 0);
    for (char b[64]; recv(fds[side != NULL], b, sizeof b, 0) > 0;)
        side ? sh->sent++ : sh->received++;
    return NULL;
}
static void spin_echo(size_t unused)
{
    pthread_create(&(pthread_t){0}, NULL, place_writes, &fds);
    for (unsigned long seen = 0;; seen++) {
        while (sh->sent == seen) {
        }
        send(fds[1], src, 24, 0);
    }
}
static double wakeup_lat(size_t slice)
{
    pthread_t thread;
    slice_ns = slice;
    socket_pair(SOCK_DGRAM);
    pid_t p = spawn(spin_echo, 0);
    pthread_create(&thread, NULL, place_writes, NULL);
    double r = RATE(unsigned long seen = sh->received; send(fds[0], src, 24, 0); while (sh->received == seen){});
    reap(p);
    pthread_cancel(thread);
    pthread_join(thread, NULL);
    return 1e6 / r / 2;
}

static const struct {
    const char *name, *unit;
    double (*run)(size_t);
    size_t arg;
} probes[] = {
    {"memcpy_1m", "GB/s", copy_bw, MESSAGE},
    {"crc_isal_4k", "GB/s", crc_isal_bw, 4096},
    {"crc_isal_64", "GB/s", crc_isal_bw, 64},
    {"crc_libdeflate_4k", "GB/s", crc_libdeflate_bw, 4096},
    {"crc_libdeflate_64", "GB/s", crc_libdeflate_bw, 64},
    {"shm_lat", "us", shm_lat, 0},
    {"shm_ring_bw", "GB/s", ring_bw, 0},
    {"cma_lat", "us", cma_lat, 8},
    {"cma_bw", "GB/s", cma_bw, MESSAGE},
    {"udp_lat", "us", socket_lat, SOCK_DGRAM},
    {"tcp_lat", "us", socket_lat, SOCK_STREAM},
    {"tcp_bw", "GB/s", tcp_bw, MESSAGE},
    {"udp_single_bw_4k", "GB/s", udp_single_bw, 4096},
    {"udp_gso_bw_4k", "GB/s", udp_gso_bw, 4096},
    {"udp_gso_bw_1k", "GB/s", udp_gso_bw, 1024},
    {"wakeup_lat", "us", wakeup_lat, 0},
    {"wakeup_short_slice_lat", "us", wakeup_lat, 100000},
};

int main(int argc, char **argv)
{
    sh = mmap(NULL, sizeof *sh, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    must(sh != MAP_FAILED, "mmap");
    memset(src, 0x5a, sizeof src);
    alarm(120);
    pin(0);
    for (size_t i = 0; i < sizeof probes / sizeof *probes; i++) {
        int wanted = argc == 1;
        for (int a = 1; a < argc; a++)
            wanted |= !strcmp(argv[a], probes[i].name);
        if (!wanted)
            continue;
        printf("%-24s %8.3f %s\n", probes[i].name, probes[i].run(probes[i].arg), probes[i].unit);
        fflush(stdout);
    }
}
