#include "fabric/ack_record.h"

#include <errno.h>
#include <sys/mman.h>

#include "os/block_signals.h"
#include "os/control.h"
#include "os/descriptor.h"
#include "os/sys.h"

/* The file grows by a multiple of every page size, and its parts stay mapped. */
enum { PART_SIZE = 64 << 10, PART_RECORDS = PART_SIZE / sizeof(struct ack_record) };

static struct ack_records {
    _Atomic int file;
    unsigned used;
    struct ack_record *last_part, *first_free;
} self = {.file = -1};

static void forget_records(void)
{
    self = (struct ack_records){.file = -1};
}

int ack_records_file(void)
{
    static struct fork_handler on_fork = {.child = forget_records};

    control_on_fork(&on_fork);
    if (self.file < 0)
        self.file = descriptor_adopt((int)syscall(SYS_memfd_create, "uroce-acks", MFD_CLOEXEC));
    return self.file;
}

/* Direct calls, because memory hooks such as UCX's take locks of their own and may call back into verbs. */
static bool grow(void)
{
    BLOCK_SIGNALS_SCOPE();
    long size = (long)(self.used * sizeof(struct ack_record));

    if (syscall(SYS_ftruncate, (int)self.file, size + PART_SIZE))
        return false;
    void *part = (void *)syscall(SYS_mmap, NULL, PART_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, (int)self.file, size);
    if (part == MAP_FAILED)
        return false;
    syscall(SYS_madvise, part, PART_SIZE, MADV_DONTFORK);
    self.last_part = part;
    return true;
}

struct ack_record *ack_record_new(void)
{
    struct ack_record *record = self.first_free;

    if (record) {
        self.first_free = record->next_free;
        return record;
    }
    int saved_errno = errno;
    bool has_room = self.file >= 0 && self.used < MAX_ACK_RECORDS && (self.used % PART_RECORDS || grow());
    errno = saved_errno;
    if (!has_room)
        return NULL;
    record = &self.last_part[self.used++ % PART_RECORDS];
    record->owed = 0; /* takes the page fault now */
    return record;
}

void ack_record_free(struct ack_record *record)
{
    record->owed = 0;
    record->next_free = self.first_free;
    self.first_free = record;
}

void ack_record_sent(struct ack_record *record, uint32_t dest_qp, uint32_t psn)
{
    uint64_t owed = atomic_load_explicit(&record->owed, memory_order_relaxed);

    /* The receiving thread may have recorded a later message meanwhile. */
    if (owed && ack_word_qp(owed) == dest_qp && psn_distance(psn, owed & PSN_MASK) >= 0)
        atomic_compare_exchange_strong(&record->owed, &owed, 0);
}
