#include "link/capture/pcapng.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "base/util.h"
#include "os/block_signals.h"
#include "os/descriptor.h"
#include "os/sys.h"

enum { BLOCK_SECTION = 0x0a0d0d0a, BLOCK_INTERFACE = 1, BLOCK_PACKET = 6, MIN_BLOCK = 12, MAX_BLOCK = 1 << 20 };
enum { OPTION_COMMENT = 1, OPTION_FLAGS = 2, OPTION_TIME_RESOLUTION = 9, FLAG_INBOUND = 1, FLAG_OUTBOUND = 2 };
enum { LINKTYPE_RAW = 101, SMALLEST_PAGE = 4096 };

/* Readers skip a block whose type has the top bit. */
#define BLOCK_FILLER 0x80000001U

/* Locked bytes: one for setting up and for a pipe's turn, a range with one for each writer, and a range of claims. */
#define LOCK_TURN (1LL << 60)
#define LOCK_WRITERS (2LL << 60)
#define LOCK_CLAIMS (3LL << 60)
#define LOCK_RANGE (1LL << 56)

struct option_head {
    uint16_t code, length;
};

struct preamble {
    struct {
        uint32_t type, length, byte_order;
        uint16_t major, minor;
        uint32_t section_length[2], length_again;
    } section;
    struct {
        uint32_t type, length;
        uint16_t link_type, reserved;
        uint32_t snap_length;
        struct option_head resolution;
        uint8_t digits[4];
        uint32_t end_of_options, length_again;
    } interface;
};

static const struct preamble preamble = {
    {BLOCK_SECTION, sizeof preamble.section, 0x1a2b3c4d, 1, 0, {UINT32_MAX, UINT32_MAX}, sizeof preamble.section},
    {BLOCK_INTERFACE,
     sizeof preamble.interface,
     LINKTYPE_RAW,
     0,
     0,
     {OPTION_TIME_RESOLUTION, 1},
     {9},
     0,
     sizeof preamble.interface}};

static void lock_byte(int fd, int command, short type, off_t byte)
{
    struct flock range = {.l_type = type, .l_start = byte, .l_len = 1};
    while (syscall(SYS_fcntl, fd, command, &range) < 0 && errno == EINTR)
        continue;
}

static bool is_locked(int fd, off_t start, off_t length)
{
    struct flock range = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    return syscall(SYS_fcntl, fd, F_OFD_GETLK, &range) == 0 && range.l_type != F_UNLCK;
}

void pcapng_claim(const struct pcapng *file, uint64_t key)
{
    lock_byte(file->fd, F_OFD_SETLK, F_WRLCK, LOCK_CLAIMS + (off_t)key);
}

bool pcapng_is_claimed(const struct pcapng *file, uint64_t key)
{
    return is_locked(file->probe, LOCK_CLAIMS + (off_t)key, 1);
}

static bool read_at(int fd, void *to, size_t size, off_t offset)
{
    return syscall(SYS_pread64, fd, to, size, offset) == (long)size;
}

/* Whether a whole block ends here. The kernel cuts a killed writer short only between pages. */
static bool is_block_end(int fd, off_t offset)
{
    uint32_t length, head[2];

    if (offset % SMALLEST_PAGE || offset == 0)
        return true;
    if (!read_at(fd, &length, sizeof length, offset - 4) || length < MIN_BLOCK || length > offset)
        return false;
    if (!read_at(fd, head, sizeof head, offset - length))
        return false;
    return head[1] == length && (head[0] == BLOCK_PACKET || head[0] == BLOCK_FILLER);
}

/* The start of the block that was cut short at `offset`. */
static off_t find_torn_block(int fd, off_t offset)
{
    off_t start = sizeof preamble;
    uint32_t head[2];

    while (start + MIN_BLOCK <= offset && read_at(fd, head, sizeof head, start)) {
        if (head[1] < MIN_BLOCK || start + head[1] > offset)
            break;
        start += head[1];
    }
    return start;
}

/* Makes one filler of a torn block and of ours behind it, which ends at `end`. */
static bool cover_tear(int fd, off_t tear, off_t end)
{
    off_t start = find_torn_block(fd, tear);
    uint32_t head[2] = {BLOCK_FILLER, (uint32_t)(end - start)};

    return end - start < MAX_BLOCK && syscall(SYS_pwrite64, fd, &head[1], sizeof head[1], end - 4) > 0 &&
           syscall(SYS_pwrite64, fd, head, sizeof head, start) > 0;
}

static int append_to_file(const struct pcapng *file, const struct iovec *parts, int count, long size)
{
    for (;;) {
        long written = syscall(SYS_writev, file->fd, parts, count);
        if (written < 0)
            return errno;
        off_t end = syscall(SYS_lseek, file->fd, 0L, SEEK_CUR), start = end - written;
        if (written < size) {
            /* Only a further write gives the reason. */
            int error = sys_write(file->fd, "", 1) < 0 ? errno : ENOSPC;
            syscall(SYS_ftruncate, file->fd, start);
            return error;
        }
        if (is_block_end(file->probe, start) || !cover_tear(file->probe, start, end))
            return 0;
    }
}

/* One write, unless a signal cuts it short. */
static int append_to_pipe(int fd, struct iovec *parts, int count)
{
    while (count) {
        long written = syscall(SYS_writev, fd, parts, count);
        if (written < 0 && errno != EINTR)
            return errno;
        size_t done = (size_t)MAX(written, 0);
        for (; count && done >= parts->iov_len; parts++, count--)
            done -= parts->iov_len;
        if (count)
            *parts = (struct iovec){(char *)parts->iov_base + done, parts->iov_len - done};
    }
    return 0;
}

static int append(const struct pcapng *file, struct iovec *parts, int count, long size)
{
    BLOCK_SIGNALS_SCOPE();
    errno = file->regular ? append_to_file(file, parts, count, size) : append_to_pipe(file->fd, parts, count);
    return errno;
}

int pcapng_append(struct pcapng *file, const struct pcapng_packet *packet)
{
    struct {
        uint8_t pad[4];
        struct option_head flags_head;
        uint32_t flags;
        struct option_head comment_head;
        char rest[136]; /* the comment, the end of the options and the length */
    } tail = {.flags_head = {OPTION_FLAGS, sizeof tail.flags},
              .flags = packet->outbound ? FLAG_OUTBOUND : FLAG_INBOUND};
    size_t pad = -packet->size % 4, rest = 0;

    if (packet->comment) {
        tail.comment_head =
            (struct option_head){OPTION_COMMENT, (uint16_t)strnlen(packet->comment, sizeof tail.rest - 8)};
        memcpy(tail.rest, packet->comment, tail.comment_head.length);
        rest = DIV_ROUND_UP(tail.comment_head.length, 4U) * 4 + sizeof(struct option_head);
    }
    uint8_t *tail_start = (uint8_t *)&tail + sizeof tail.pad - pad;
    size_t tail_size = (size_t)((uint8_t *)tail.rest + rest + 4 - tail_start);
    uint32_t head[] = {BLOCK_PACKET,         0, 0, (uint32_t)(packet->time >> 32), (uint32_t)packet->time, packet->size,
                       packet->original_size};
    head[1] = (uint32_t)(sizeof head + packet->size + tail_size);
    memcpy(tail.rest + rest, &head[1], sizeof head[1]);
    struct iovec parts[] = {{head, sizeof head}, {(void *)packet->bytes, packet->size}, {tail_start, tail_size}};

    lock_take(&file->lock);
    if (!file->regular)
        lock_byte(file->fd, F_OFD_SETLKW, F_WRLCK, LOCK_TURN);
    int error = append(file, parts, ARRAY_SIZE(parts), head[1]);
    if (!file->regular)
        lock_byte(file->fd, F_OFD_SETLK, F_UNLCK, LOCK_TURN);
    lock_give(&file->lock);
    return error;
}

static bool has_preamble(const struct pcapng *file)
{
    struct preamble found;
    return read_at(file->probe, &found, sizeof found, 0) && memcmp(&found, &preamble, sizeof found) == 0;
}

static int set_up(const struct pcapng *file, enum pcapng_mode mode)
{
    bool live = is_locked(file->fd, LOCK_WRITERS, LOCK_RANGE);

    lock_byte(file->fd, F_OFD_SETLK, F_WRLCK, LOCK_WRITERS + (off_t)(sys_random() % LOCK_RANGE));
    if (file->regular ? (live || mode == PCAPNG_JOIN) && has_preamble(file) : live)
        return 0;
    if (file->regular && syscall(SYS_ftruncate, file->fd, 0L) < 0)
        return errno;
    return append(file, &(struct iovec){(void *)&preamble, sizeof preamble}, 1, sizeof preamble);
}

static int open_adopted(const char *path, int flags)
{
    return descriptor_adopt((int)syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC | O_NOCTTY, 0666));
}

int pcapng_open(struct pcapng *file, const char *path, enum pcapng_mode mode)
{
    struct stat status;

    *file = (struct pcapng){.fd = open_adopted(path, O_WRONLY | O_CREAT | (mode == PCAPNG_JOIN ? O_NONBLOCK : 0)),
                            .probe = -1};
    if (file->fd < 0)
        return errno == ENXIO ? EPIPE : errno;
    if (syscall(SYS_fstat, file->fd, &status) == 0 && syscall(SYS_fcntl, file->fd, F_SETFL, O_APPEND) == 0) {
        uint64_t state = status.st_dev;
        state = random_next(&state) ^ status.st_ino;
        file->identity = random_next(&state);
        file->regular = S_ISREG(status.st_mode);
        file->probe = open_adopted(path, file->regular ? O_RDWR : O_WRONLY | O_NONBLOCK);
    }
    int error = file->probe < 0 ? errno : 0;
    if (!error) {
        lock_byte(file->fd, F_OFD_SETLKW, F_WRLCK, LOCK_TURN);
        error = set_up(file, mode);
        lock_byte(file->fd, F_OFD_SETLK, F_UNLCK, LOCK_TURN);
    }
    if (error) {
        descriptor_close(file->fd);
        descriptor_close(file->probe);
    }
    return error;
}

void pcapng_mend(int probe)
{
    uint32_t filler[] = {BLOCK_FILLER, MIN_BLOCK, MIN_BLOCK};
    char path[32];

    off_t end = syscall(SYS_lseek, probe, 0L, SEEK_END);
    if (end < 0 || is_block_end(probe, end))
        return;
    /* That may only be a block that another is writing now. Appending waits for it, and covers a true tear. */
    snprintf(path, sizeof path, "/proc/thread-self/fd/%d", probe);
    struct pcapng file = {.fd = open_adopted(path, O_WRONLY | O_APPEND), .probe = probe, .regular = true};
    if (file.fd >= 0)
        append(&file, &(struct iovec){filler, sizeof filler}, 1, sizeof filler);
    descriptor_close(file.fd);
}
