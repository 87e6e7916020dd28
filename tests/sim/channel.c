/* What carries packets from one process to another, and all the harm that it does. */
#include <stdlib.h>

#include "sim.h"
#include "wire/icrc.h"

static const struct udp_fields ports = {0xc000, ROCE_PORT, 0};

static struct transfer *transfer_new(struct channel *channel, const struct path *path, const struct packet *run,
                                     uint32_t size)
{
    struct transfer *transfer = malloc(sizeof *transfer + size);
    *transfer = (struct transfer){
        .channel = channel, .size = size, .packets = packet_count(run), .opcode = run->opcode, .path = *path};
    return transfer;
}

struct transfer *transfer_of_frame(struct channel *channel, const struct path *path, const struct packet *packet,
                                   const struct span *payload, uint32_t offset)
{
    struct frame_layout layout = frame_measure(path, packet);
    struct transfer *transfer = transfer_new(channel, path, packet, layout.size);
    struct udp_fields udp = ports;

    if (gid_is_ipv4(&path->source) && path->format == LINK_ROCE && chance(100))
        udp.ip_id = transfer->ip_id = below(65536);
    frame_build(transfer->bytes, &layout, path, packet);
    span_read(payload, offset, transfer->bytes + layout.payload, packet->length, NULL);
    icrc_seal(path, &udp, transfer->bytes, &layout);
    return transfer;
}

struct transfer *transfer_of_run(struct channel *channel, const struct path *path, const struct packet *run,
                                 const struct span *payload)
{
    uint8_t headers[MAX_HEADER_SIZE];
    size_t size = packet_build(headers, run);
    struct transfer *transfer = transfer_new(channel, path, run, size + run->length);

    transfer->mtu = run->mtu;
    memcpy(transfer->bytes, headers, size);
    span_read(payload, 0, transfer->bytes + size, run->length, NULL);
    return transfer;
}

bool transfer_parse(const struct transfer *transfer, struct arrival *arrival)
{
    struct packet *packet = &arrival->packet;
    struct frame_layout layout;
    struct udp_fields udp = ports;

    arrival->path = transfer->path;
    if (transfer->channel->carries_runs) {
        REQUIRE(packet_parse(packet, transfer->bytes, transfer->size) == PARSE_OK, "a run does not parse");
        packet->mtu = transfer->mtu;
        return true;
    }
    /* One damaged frame in 65,536 passes for a sound one with another ID. That is known, and not what is tested. */
    bool is_sound = frame_parse(packet, &layout, &arrival->path, transfer->bytes, transfer->size) == PARSE_OK &&
                    icrc_check(&arrival->path, &udp, transfer->bytes, &layout) && udp.ip_id == transfer->ip_id;
    REQUIRE(is_sound || transfer->channel->corruption, "a sound frame was refused");
    return is_sound;
}

void channel_update_receiver(const struct channel *channel)
{
    struct process *receiver = channel->receiver;

    receiver->next_arrival = NEVER;
    for (const struct channel *each = receiver->inbound; each < receiver->inbound + world.process_count; each++)
        receiver->next_arrival = MIN(receiver->next_arrival, heap_first_due(&each->transfers));
}

static uint64_t enqueue(struct channel *channel, struct transfer *transfer, bool late)
{
    channel->busy_until = MAX(channel->busy_until, world.now) + transfer->packets * channel->packet_time;
    uint64_t arrival = channel->busy_until + channel->delay;
    if (late)
        arrival += below(ONE_OF(2, 4, 50) * channel->delay);

    REQUIRE(heap_reserve(&channel->transfers, channel->transfers.count + 1), "out of memory");
    transfer->arrival = (struct heap_node){0};
    heap_set(&channel->transfers, &transfer->arrival, arrival);
    channel->packets += transfer->packets;
    channel_update_receiver(channel);
    return arrival;
}

static bool loses_next(const struct channel *channel)
{
    bool in_outage = channel->outage_at && world.now - channel->outage_at < OUTAGE;

    return world.packets == world.doomed || in_outage || chance(channel->loss) || channel->packets >= channel->capacity;
}

uint64_t channel_send(struct transfer *transfer)
{
    struct channel *channel = transfer->channel;

    world.packets++;
    bool lost = loses_next(channel);
    if (channel->fails_after_grant && !channel->outage_at && transfer->opcode == OPCODE_TID_WRITE_RESPONSE)
        channel->outage_at = world.now;
    if (lost) {
        free(transfer);
        return 0;
    }
    if (chance(channel->marking))
        transfer->path.traffic_class |= ECN_CONGESTED;
    if (chance(channel->corruption)) {
        uint32_t at = below(chance(500) ? transfer->size : MIN(transfer->size, MAX_FRAME_HEAD));
        transfer->bytes[at] ^= (uint8_t)(1 + below(255));
    }
    uint64_t arrival = enqueue(channel, transfer, chance(channel->reordering));
    if (chance(channel->duplication)) {
        size_t size = sizeof *transfer + transfer->size;
        enqueue(channel, memcpy(malloc(size), transfer, size), chance(500));
    }
    return arrival;
}

struct transfer *channel_peek(const struct channel *channel)
{
    if (heap_first_due(&channel->transfers) > world.now)
        return NULL;
    return CONTAINER_OF(heap_first(&channel->transfers), struct transfer, arrival);
}

void channel_consume(struct transfer *transfer)
{
    struct channel *channel = transfer->channel;

    heap_remove(&channel->transfers, &transfer->arrival);
    channel->packets -= transfer->packets;
    free(transfer);
}
