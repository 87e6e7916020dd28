/*
 * The shared-memory link. A sender makes one segment for each pair of addresses and process that it sends to, and
 * passes it to that process's control socket. The connection then carries wake-ups one way and offers of event slots
 * the other, and its hang-up tells either end that the other has gone. link.h states the locking, and ops.h the
 * operations.
 */
#pragma once

#include "link/link.h"
#include "link/shm/ring.h"
#include "link/shm/streaming.h"

enum { SHM_MAX_LOCAL_ADDRESSES = 64, SHM_PAUSED_QPS = 512, SHM_WRITER_QPS = 1 << 16, LARGEST_PAGE = 64 << 10 };

/* A change to this, to a record or to either offer needs a new version in fabric/control_socket.c. */
struct shm_segment {
    /*
     * For each QP of the writer, at its number's remainder: 0, or the newest message that the reader has put in place.
     * The writer looks only when an ACK may never come, so the reader keeps these cache lines.
     */
    _Atomic uint32_t delivered[SHM_WRITER_QPS];
    /* An enum shm_sleep. The reader sets it before it sleeps, and the writer that takes on waking it clears it. */
    _Atomic uint32_t reader_asleep;
    /* The writer's: a bit for each ring that it has used. To look at another would commit a page. */
    _Atomic uint32_t rings_in_use;
    /* The reader's: the numbers of its QPs that want no unreliable packets for now, each at its remainder. */
    _Alignas(128) _Atomic uint32_t paused[SHM_PAUSED_QPS];
    struct shm_ring_place {
        _Alignas(LARGEST_PAGE) struct ring ring;
    } places[SHARDS]; /* by the shard of the destination QP */
};

/* Most processes use only the first ring, so each of the others has one page of address space until it is used. */
struct shm_ring_map {
    struct ring *ring;
    size_t size;
};

enum shm_sleep {
    SHM_AWAKE,
    SHM_ASLEEP,
    SHM_ASLEEP_BRIEFLY, /* it need not be woken for a packet that nothing waits for, or that its program will take */
};

/* What a record holds before the packet's headers and payload. */
struct shm_prefix {
    uint8_t mtu_and_format; /* the run's MTU as a power of two (0 if none), and above it the enum link_format */
    uint8_t traffic_class, hop_limit;
    uint8_t service_level; /* and SHM_GLOBAL; with SHM_WITH_ACK the record ends in an ACK, which counts as earlier */
};
/* shm_send_staged adds these to a path's format and service level. */
enum { SHM_DAMAGED = 8, SHM_RECORDED = 0x40 };
enum { SHM_MTU_MASK = 0xf, SHM_FORMAT_SHIFT = 4, SHM_FORMAT_MASK = 0xb, SHM_WITH_ACK = 0x20, SHM_GLOBAL = 0x80 };
/* A request's enum ack_interest: the first is in `mtu_and_format`, and the second in `service_level`. */
enum { SHM_ACK_UNWATCHED = 0x40, SHM_ACK_COMPLETES = 0x10 };

/* In an entry of `delivered`, beside the PSN. */
enum { SHM_DELIVERED = PSN_MASK + 1 };

/* The body of CONTROL_OFFER_RING. */
struct shm_offer {
    uint64_t salt;
    struct gid source, destination;
    uint16_t source_lid, destination_lid;
};

/* From a reader, with the descriptor of a slot's notices. Slot 0 comes first, with that of the table. */
struct shm_event_offer {
    uint32_t slot, generation;
};

/* A ring that has touched no more keeps its pages. */
enum { SHM_QUIET_BYTES = 2 * RING_SHORT_LAP };

struct shm_writer {
    _Alignas(128) struct lock lock; /* it also keeps the segment mapped */
    struct shm_segment *segment;    /* NULL while the sender is not connected */
    struct ring_writer ring;
    uint64_t tidied_position;
    struct streaming streaming;
};

/* What a reader has offered of its event slots. */
struct shm_peer_events {
    struct event_table *table;
    struct {
        int fd;
        uint32_t generation; /* 0 if there is no descriptor */
    } slots[EVENT_SLOTS];
};

enum { SHM_STAGED_POSITIONS = 128 };

struct shm_sender {
    struct shm_writer writers[SHARDS];
    struct shm_ring_map maps[SHARDS]; /* each under its writer's lock */
    struct link_channel channel;
    _Atomic bool is_connected;
    _Atomic uint64_t full_since; /* 0 unless the last unreliable packet found no room */
    struct watch watch;
    struct gid source, destination;
    uint64_t failed_at, failed_epoch;
    struct shm_sender *next;
    /* A delayed packet leaves by a copy of its route, so its position is kept here, at its QP number's remainder. */
    _Atomic uint64_t staged_positions[SHM_STAGED_POSITIONS];

    struct lock events_lock; /* comes after a writer's */
    struct shm_peer_events *events;
};

/* One ring of a segment that we read. Its shard's lock covers it. */
struct shm_reader {
    _Alignas(128) struct ring_reader ring;
    struct shm_inbound *inbound;
    struct list_node node; /* in its shard's list, once a round has seen that the ring is in use */
};

struct shm_inbound {
    struct shm_reader readers[SHARDS];
    struct shm_segment *segment;
    struct shm_ring_map maps[SHARDS];
    uint64_t salt;

    struct short_source source; /* its port is that of the destination address */
    struct shm_link *shm;
    struct watch watch; /* closed once the writer has gone; what it wrote is still read */
    struct list_node node;
    uint32_t *offered; /* NULL, or the generation of each event slot that the writer has been offered */
};

/* Its shard's lock covers it. */
struct shm_shard {
    _Alignas(128) struct list readers;
    struct shm_inbound *reading; /* whose record is being delivered, or NULL */
    enum ack_interest interest;  /* of that record */
};

struct shm_link {
    struct shm_shard shards[SHARDS];
    struct link link;
    uint8_t slot;

    /* Covers connecting and closing. The lists only grow, and are published with release, so readers take no lock. */
    struct lock lock;
    struct shm_sender *_Atomic senders[256];             /* by slot */
    struct gid local_addresses[SHM_MAX_LOCAL_ADDRESSES]; /* destinations that are on this host */
    _Atomic unsigned local_count;
    _Atomic uint64_t epoch;     /* steps whenever a new peer may have appeared */
    _Atomic bool has_long_ring; /* one that has touched more pages than a quiet one keeps */

    /* The receiver's. */
    control_handler *serve_offer;
    bool refuses_offers;
    struct list inbound;
    uint64_t inbound_ids;
    unsigned notice_fds; /* of all the senders' `events` */
    uint64_t tidied_at;
};

static inline struct shm_link *shm_of(struct link *link)
{
    return CONTAINER_OF(link, struct shm_link, link);
}

static inline struct shm_sender *shm_sender_of(const struct link_channel *channel)
{
    return CONTAINER_OF(channel, struct shm_sender, channel);
}

static inline struct event_loop *shm_loop(const struct shm_link *shm)
{
    return &shm->link.links->loop;
}

static inline enum ack_interest shm_interest(struct shm_prefix prefix)
{
    if (prefix.service_level & SHM_ACK_COMPLETES)
        return ACK_COMPLETES;
    return prefix.mtu_and_format & SHM_ACK_UNWATCHED ? ACK_UNWATCHED : ACK_AWAITED;
}

/* shm.c */

extern const struct link_ops shm_ops;

/* NULL if there is no memory. */
struct shm_link *shm_new(uint8_t slot, control_handler *serve_offer);

/* segment.c */

/* NULL unless the file is a segment, and there is room. */
struct shm_segment *shm_map(int fd, struct shm_ring_map rings[SHARDS]);
bool shm_map_whole_ring(struct shm_ring_map *map);
/* Does nothing to NULL. */
void shm_unmap(struct shm_segment *segment, const struct shm_ring_map rings[SHARDS]);

/* connect.c */

bool shm_prepare(struct link *link, const struct path *path, unsigned scope);
struct link_channel *shm_find_channel(struct link *link, const struct path *path, uint8_t slot);
bool shm_is_connected(const struct link_channel *channel);
uint64_t shm_tidy(struct link *link, uint64_t now);

/* send.c */

int shm_send(struct link_channel *channel, struct link_route *route, const struct path *path, const struct packet *run,
             const struct span *payload);
void shm_prepare_predicted(struct link_channel *channel, struct link_route *route, const struct qp *qp);
bool shm_send_predicted(struct link_channel *channel, struct link_route *route, const struct qp *qp,
                        const struct short_packet *packet);
bool shm_admit_staged(struct link_channel *channel, const struct packet *packet);
bool shm_send_staged(struct link_channel *channel, struct link_route *route, const struct staged_packet *staged);
bool shm_take_recorded_ack(struct link_channel *channel, uint32_t qp_number, uint32_t *psn);
enum silence_cause shm_explain_silence(struct link_channel *channel, const struct link_route *route,
                                       const struct path *path, uint8_t slot, uint64_t heard_at, uint64_t now);

/* wake.c */

/* What a record that has just been committed holds. */
struct shm_news {
    uint32_t dest_qp;
    bool has_other;            /* anything but the next two */
    bool completes, solicited; /* a request that gives a receive completion */
    bool has_ack;
    uint8_t interest; /* in that ACK */
};

/* For a reader that sleeps. Needs the writer's lock. */
NOINLINE void shm_wake_reader(struct shm_sender *sender, const struct shm_writer *writer, struct shm_news news);
void shm_offer_events(struct link *link, uint32_t qp_number, struct event_slot *const slots[2]);
/* These two need the worker's lock. The first takes over `fd`, which may be -1. */
void shm_take_event_offer(struct shm_sender *sender, const struct shm_event_offer *offer, int fd);
void shm_forget_event_offers(struct shm_sender *sender);

/* receive.c */

void shm_serve(struct link *link, int connection, const void *body, size_t size, int passed);
/* Takes rings again, if a shortage has stopped that. Needs the control lock. */
void shm_resume_offers(struct shm_link *shm);
unsigned shm_receive(struct link *link, uint64_t now);
unsigned shm_receive_shard(struct link *link, unsigned shard, bool *needs_worker, uint64_t now);
unsigned shm_drain(struct link *link, uint64_t now);
bool shm_peek(struct link *link, struct link_cursor *cursor);
bool shm_parse(const struct link_cursor *cursor, uint8_t opcode, struct short_arrival *arrival);
void shm_record_predicted(struct link_cursor *cursor, struct link_route *route, const struct qp *qp,
                          const struct short_packet *packet);
void shm_consume(struct link_cursor *cursor);
void shm_pause(struct link *link, uint32_t qp_number, bool paused);
bool shm_prepare_ack(struct link *link, struct link_route *route, const struct qp *qp);
bool shm_record_ack(struct link *link, struct link_route *route, const struct qp *qp, uint32_t psn,
                    const struct packet *extension_ack);
void shm_forget_ack(struct link *link, struct link_route *route);
/* These two decode a record whose bytes may be changing. `arrival->path` already has the ring's addresses. */
bool shm_decode(struct arrival *arrival, const uint8_t *record, uint32_t size);
bool shm_decode_short(struct short_arrival *arrival, uint8_t opcode, const uint8_t *record, uint32_t size);
int shm_prepare_sleep(struct link *link, struct pollfd *fds, bool listening, uint64_t until);
void shm_wake(struct link *link, const struct pollfd *fds, int count, uint64_t now);
