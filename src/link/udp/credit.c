#include "link/udp/credit.h"

#include "base/bytes.h"

/* A blocked sender repeats its request, at intervals that double while nothing answers. */
#define MIN_ASK_INTERVAL MICROSECONDS(200)
#define MAX_ASK_INTERVAL MILLISECONDS(1000)

/* A window lasts this long from its request. The receiver counts it for longer, and from a later time. */
#define WINDOW_TIME MILLISECONDS(40)
#define SHARE_TIME MILLISECONDS(50)

enum {
    REQUESTS_PER_WINDOW = 3,
    /* In microseconds. On a longer path, a window for each round trip may be less than the pace allows. */
    MAX_ROUND_TRIP = 4000,
};

static struct credit_account *account_at(struct credit_accounts *accounts, const struct gid *address, uint8_t slot)
{
    uint64_t host = get_be64(address->raw + 8);

    /* The processes of one host never share a place. */
    return &accounts->list[(random_next(&host) + slot) % CREDIT_ACCOUNTS];
}

static bool is_for(const struct credit_account *account, const struct gid *address, uint8_t slot)
{
    return account->slot == slot && gid_equal(&account->address, address);
}

static bool is_valid(const struct credit_account *account, uint64_t now)
{
    return now < atomic_load_explicit(&account->valid_until, memory_order_relaxed);
}

static void keep_valid(struct credit_account *account, uint64_t until)
{
    atomic_store_explicit(&account->valid_until, until, memory_order_relaxed);
}

static uint32_t microseconds(uint64_t time)
{
    return (uint32_t)(time / MICROSECONDS(1));
}

static uint64_t pause_bit(uint32_t qp)
{
    return 1ULL << qp % 64;
}

/* A datagram may overdraw the window, so that the smallest window still lets the largest one through. */
static uint32_t datagrams_allowed(const struct credit_account *account, uint32_t charge)
{
    int32_t left = (int32_t)(account->answered + account->window - account->sent);
    return left > 0 ? DIV_ROUND_UP((uint32_t)left, charge) : 0;
}

int credit_take(struct credit_accounts *accounts, const struct credit_use *use, uint32_t count)
{
    struct credit_account *account = account_at(accounts, use->address, qpn_slot(use->qp));
    int taken = NO_CREDIT;

    if (!is_valid(account, use->now))
        return NO_CREDIT;
    lock_take(&accounts->lock);
    if (is_for(account, use->address, qpn_slot(use->qp))) {
        bool is_open = use->now < account->window_until && !(account->paused & pause_bit(use->qp));
        count = is_open ? MIN(count, datagrams_allowed(account, use->charge)) : 0;
        account->sent += count * use->charge;
        taken = (int)count;
    }
    lock_give(&accounts->lock);
    return taken;
}

void credit_give_back(struct credit_accounts *accounts, const struct credit_use *use, uint32_t count)
{
    struct credit_account *account = account_at(accounts, use->address, qpn_slot(use->qp));

    lock_take(&accounts->lock);
    /* A position that another thread has put in a request stands. */
    if (is_for(account, use->address, qpn_slot(use->qp)))
        account->sent -= MIN(count * use->charge, account->sent - account->asked);
    lock_give(&accounts->lock);
}

/*
 * What went by the pace has not been counted and may be unread, so there is no window until a fresh request has been
 * answered. The position steps on, which shuts out the answers to earlier ones.
 */
static void open_account(struct credit_account *account, uint64_t now)
{
    account->asked = account->answered = ++account->sent;
    account->window = 0;
    account->paused = 0;
    account->ask_again_at = 0;
    account->ask_interval = MIN_ASK_INTERVAL;
    keep_valid(account, now + CREDIT_WAIT);
}

/* False if another destination is still using the place. */
static bool claim(struct credit_accounts *accounts, struct credit_account *account, const struct credit_use *use)
{
    if (is_valid(account, use->now) || use->now < account->ask_again_at)
        return false;
    account->address = *use->address;
    account->slot = qpn_slot(use->qp);
    account->answers = use->is_local;
    account->sent = account->asked = account->answered = (uint32_t)random_next(&accounts->secret);
    account->round_trip = use->is_local ? 0 : UINT32_MAX;
    account->ask_interval = MIN_ASK_INTERVAL;
    return true;
}

static bool is_request_due(struct credit_account *account, uint32_t qp, bool is_blocked, uint64_t now)
{
    if (is_blocked && account->answers && !is_valid(account, now))
        open_account(account, now);
    /* Each paused QP asks for itself, since other QPs' requests keep putting off `ask_again_at`. */
    if (account->answers && now >= account->ask_paused_at) {
        account->paused_to_ask = account->paused;
        account->ask_paused_at = now + MIN_ASK_INTERVAL;
    }
    if (is_blocked && account->paused_to_ask & pause_bit(qp)) {
        account->paused_to_ask &= ~pause_bit(qp);
        return true;
    }
    if (is_blocked && now >= account->ask_again_at) {
        account->ask_interval = MIN(account->ask_interval * 2, MAX_ASK_INTERVAL);
        return true;
    }
    return is_valid(account, now) && account->sent - account->asked > account->window / REQUESTS_PER_WINDOW;
}

bool credit_ask(struct credit_accounts *accounts, const struct credit_use *use, bool is_blocked,
                struct credit_message *request)
{
    struct credit_account *account = account_at(accounts, use->address, qpn_slot(use->qp));

    lock_take(&accounts->lock);
    bool is_known = is_for(account, use->address, qpn_slot(use->qp)) || (is_blocked && claim(accounts, account, use));
    bool is_due = is_known && is_request_due(account, use->qp, is_blocked, use->now);
    if (is_due) {
        /* The receiver has the whole wait to answer its first request, however old the credit is. */
        if (account->answers && is_valid(account, use->now))
            keep_valid(account, use->now + CREDIT_WAIT);
        account->answers = false;
        account->asked = account->sent;
        account->ask_again_at = use->now + account->ask_interval;
        *request = (struct credit_message){.qp = use->qp, .position = account->sent, .time = microseconds(use->now)};
    }
    lock_give(&accounts->lock);
    return is_due;
}

static void take_answer(struct credit_account *account, const struct credit_message *answer, uint64_t now)
{
    /* The receiver's reading of the clock may be older than the sender's. */
    uint32_t round_trip = (uint32_t)MAX((int32_t)(microseconds(now) - answer->time), 0);

    account->round_trip = MIN(account->round_trip, round_trip);
    if (account->round_trip > MAX_ROUND_TRIP)
        return;
    account->answers = true;
    if (!is_valid(account, now))
        return;
    keep_valid(account, now + (answer->position == account->asked ? WINDOW_TIME : CREDIT_WAIT));
    /* Even a late answer's window can be used, or a standing queue would stop the sender for good. */
    account->window_until = now + WINDOW_TIME - MIN(round_trip * MICROSECONDS(1), WINDOW_TIME / 4 * 3);
    account->answered = answer->position;
    account->window = MIN(answer->window, MAX_CREDIT_WINDOW);
    account->paused =
        answer->paused ? account->paused | pause_bit(answer->qp) : account->paused & ~pause_bit(answer->qp);
    account->ask_interval = MIN_ASK_INTERVAL;
    account->ask_again_at = now + MIN_ASK_INTERVAL;
}

void credit_accept(struct credit_accounts *accounts, const struct gid *source, const struct credit_message *answer,
                   uint64_t now)
{
    struct credit_account *account = account_at(accounts, source, answer->slot);

    lock_take(&accounts->lock);
    if (is_for(account, source, answer->slot) &&
        answer->position - account->answered <= account->asked - account->answered)
        take_answer(account, answer, now);
    lock_give(&accounts->lock);
}

void credit_grant(struct credit_grants *grants, const struct gid *source, struct credit_message *request, uint32_t room,
                  uint64_t now)
{
    struct credit_grant *own = NULL, *oldest = grants->list;
    uint32_t senders = 1, taken = 0;
    uint16_t qp = (uint16_t)request->qp;

    for (struct credit_grant *grant = grants->list; grant < grants->list + CREDIT_GRANTS; grant++) {
        if (grant->slot == request->slot && gid_equal(&grant->address, source)) {
            own = grant;
        } else if (now < grant->counts_until) {
            senders++;
            taken += grant->window;
        }
        if (grant->counts_until < oldest->counts_until)
            oldest = grant;
    }
    /* A newcomer gets one datagram at a time, until the others have asked again and been cut to their shares. */
    room = MIN(room, MAX_CREDIT_WINDOW);
    request->window = MAX(MIN(room / senders, room - MIN(taken, room)), 1U);
    request->paused = grants->paused[qp / 64] & pause_bit(qp);
    *(own ?: oldest) = (struct credit_grant){*source, request->slot, request->window, now + SHARE_TIME};
}

void credit_pause(struct credit_grants *grants, uint32_t qp_number, bool paused)
{
    uint16_t qp = (uint16_t)qp_number;

    if (paused)
        grants->paused[qp / 64] |= pause_bit(qp);
    else
        grants->paused[qp / 64] &= ~pause_bit(qp);
}
