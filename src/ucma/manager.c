#include "ucma/manager.h"

#include <errno.h>

#include "diag/explain.h"
#include "fabric/broker_message.h"
#include "fabric/fabric.h"
#include "link/capture/recorder.h"
#include "link/udp/nat.h"
#include "os/clock.h"
#include "os/log.h"
#include "os/sys.h"
#include "os/timer_fd.h"
#include "ucma/address.h"
#include "ucma/channel.h"
#include "ucma/devices.h"
#include "ucma/incoming.h"
#include "ucma/liveness.h"
#include "ucma/unacknowledged.h"
#include "ucma/unanswered.h"
#include "verbs/adapter.h"

enum { CATCH_UP_ROUNDS = 16 };

static struct cm machine;
static struct liveness liveness;
static bool running;
static struct timer_fd timer;
static uint64_t armed_for;

static void log_message(const char *verb, const struct gid *peer, const struct cm_message *message)
{
    if (log_enabled(LOG_DEBUG))
        log_print(LOG_DEBUG, "CM %s %s %s, IDs %#x and %#x", cm_type_name(message->type), verb, gid_text(peer).text,
                  message->local_id, message->remote_id);
}

static void send_message(struct cm *cm, const struct path *path, const struct cm_message *message)
{
    uint8_t mad[MAD_SIZE];
    log_message("to", &path->destination, message);
    mad_build(mad, message);
    device_send_mad(path, mad);
    if (message->type == CM_REQ || message->type == CM_SIDR_REQ)
        unanswered_sent(path, clock_now());
}

static void set_record(struct cm *cm, const struct cm_record *record)
{
    fabric_send(&(struct broker_message){.request = BROKER_SET_RECORD, .record = *record});
}

static const struct cm_operations operations = {
    .send = send_message, .report = incoming_report, .set_record = set_record};

void manager_schedule(void)
{
    if (!running)
        return;
    /* Waking early is harmless, and cheaper than moving the timer for every answer. */
    uint64_t deadline = MIN(unanswered_deadline(), unacknowledged_deadline());
    deadline = MIN(deadline, cm_deadline(&machine));
    if (deadline == NEVER || deadline >= armed_for)
        return;
    armed_for = deadline;
    timer_fd_set(&timer, deadline);
}

static void run_timers(struct timer_fd *expired)
{
    uint64_t now = clock_now();

    armed_for = NEVER;
    cm_expire(&machine, now);
    unanswered_review(&machine, now);
    unacknowledged_review(now);
    manager_schedule();
}

static void check_liveness(struct timer_fd *expired)
{
    liveness_expire(&liveness, clock_now());
    manager_schedule();
}

/* Messages come by way of the broker, so a DREQ could overtake the data and ACKs that were sent before it. */
static void catch_up(void)
{
    worker_lock(adapter_worker());
    for (int i = 0; i < CATCH_UP_ROUNDS && worker_run(adapter_worker(), clock_now(), 0).packets; i++)
        continue;
    worker_unlock(adapter_worker());
}

/* The broker passes on a request with a bad ICRC, because it cannot tell the user of NAT itself. */
static bool check_icrc(struct device *device, const struct datagram *datagram, const struct path *path,
                       const struct frame_layout *layout)
{
    struct udp_fields udp = datagram->udp;

    if (icrc_check(path, &udp, datagram->frame, layout))
        return true;
    port_count(&device->port, COUNTER_BAD_ICRC, 1);
    if (path->format == LINK_ROCE) {
        worker_lock(adapter_worker());
        nat_examine(&adapter_worker()->links, datagram, layout, QPN_GSI);
        worker_release(adapter_worker());
    }
    return false;
}

static void receive(const struct datagram *datagram, uint32_t listener)
{
    struct path path = datagram->path;
    struct frame_layout layout;
    struct packet packet;
    struct cm_message message;

    if (!running || frame_parse(&packet, &layout, &path, datagram->frame, datagram->size) != PARSE_OK ||
        !packet_is_mad(&packet) || !mad_parse(&message, packet.payload))
        return;
    struct device *device = device_with_gid(&path.destination, NULL);
    if (!device || device->port.down)
        return;
    recorder_received(&adapter_worker()->links, datagram);
    if (!check_icrc(device, datagram, &path, &layout))
        return;
    port_count(&device->port, COUNTER_RECEIVED_PACKETS, 1);
    unanswered_heard(&path.source);
    log_message("from", &path.source, &message);
    if (path.format != settings()->link)
        explain_link_format(adapter_worker(), &path);
    if (message.type == CM_DREQ)
        catch_up();
    liveness_receive(&liveness, &path, &message);
    if (cm_receive(&machine, &path, &message, clock_now()))
        incoming_request(id_find(listener), &path, &message);
    manager_schedule();
}

static void restore_id(struct cm_id *id, void *unused)
{
    address_restore(id);
}

static void restore(void)
{
    if (!running)
        return;
    channels_each_id(restore_id, NULL);
    cm_repeat_records(&machine);
}

int manager_start(struct device *device)
{
    static const struct fabric_manager manager = {.receive = receive, .restore = restore};

    int error = device_start(device);
    if (error || running)
        return error;
    error = timer_fd_open(&timer, run_timers);
    if (error)
        return error;
    cm_init(&machine, &operations, fabric_slot(), sys_random());
    liveness_init(&liveness, &machine, check_liveness);
    fabric_set_manager(&manager);
    devices_follow();
    armed_for = NEVER;
    running = true;
    return 0;
}

struct cm *manager_machine(void)
{
    return &machine;
}

/* On this host, a new broker finds out who died with the old one. */
static bool needs_liveness(const struct cm_id *id)
{
    return settings()->extensions && !id_is_datagram(id) && !id->device->netdev.loopback &&
           !device_with_gid(&id->destination_gid, NULL);
}

uint16_t manager_request_tcp_port(const struct cm_id *id, const struct path *path)
{
    return needs_liveness(id) ? liveness_listen(&liveness, path, id->device->netdev.index) : 0;
}

uint16_t manager_reply_tcp_port(const struct cm_id *id)
{
    const struct cm_connection *connection = id->connection;

    if (connection->state != CM_REQ_RECEIVED || !connection->request.tcp_port || !needs_liveness(id))
        return 0;
    return liveness_connect(&liveness, &connection->path, id->device->netdev.index, connection->request.tcp_port);
}

void manager_release(struct cm_connection *connection)
{
    cm_release(connection, clock_now());
    manager_schedule();
}

void manager_forget(void)
{
    running = false;
    unanswered_forget();
    unacknowledged_forget();
}
