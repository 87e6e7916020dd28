/*
 * Flow control for UC and UD, which nothing acknowledges. A sender puts a request behind its datagrams, and the
 * receiver answers when it has read that far, with the room that the sender may fill from there on. Sizes are what a
 * socket is charged (frame_truesize). This is only the bookkeeping: it sends nothing and reads no clock.
 */
#pragma once

#include "base/util.h"
#include "os/lock.h"
#include "wire/credit.h"
#include "wire/path.h"

/* A sender waits this long for a receiver that has been answering. */
#define CREDIT_WAIT MILLISECONDS(200)

enum { CREDIT_ACCOUNTS = 256, CREDIT_GRANTS = 64, MAX_CREDIT_WINDOW = 2 << 20 };

/* What has been sent to one process. */
struct credit_account {
    _Atomic uint64_t valid_until; /* written under the lock; read without it, so that light traffic takes none */
    struct gid address;
    uint8_t slot;
    bool answers;                   /* it has answered since the latest request. Starts true on this host */
    uint32_t sent, asked, answered; /* positions, which wrap */
    uint32_t window;
    uint32_t round_trip; /* the least seen, in microseconds */
    uint64_t window_until, ask_again_at, ask_interval;
    uint64_t paused, paused_to_ask; /* a bit for each QP number modulo 64 */
    uint64_t ask_paused_at;         /* when the second is next filled from the first */
};

/* The sending side. Zero to begin with, but for `secret`. Any thread may use it. */
struct credit_accounts {
    struct lock lock; /* taken alone */
    uint64_t secret;  /* from which first positions are drawn, so that stale and blindly forged answers miss */
    struct credit_account list[CREDIT_ACCOUNTS];
};

/* Datagrams of one size that are about to be sent. */
struct credit_use {
    const struct gid *address;
    uint32_t qp, charge;
    bool is_local; /* only credit_ask reads it */
    uint64_t now;
};

enum { NO_CREDIT = -1 };

/* Takes credit for up to `count` datagrams, and returns for how many. NO_CREDIT if the destination gives none. */
int credit_take(struct credit_accounts *accounts, const struct credit_use *use, uint32_t count);
void credit_give_back(struct credit_accounts *accounts, const struct credit_use *use, uint32_t count);

/*
 * Whether a request is to follow what has been sent. If so, fills it in but for the slot. `is_blocked` says that the
 * credit, or the pace for want of any, has held datagrams back.
 */
bool credit_ask(struct credit_accounts *accounts, const struct credit_use *use, bool is_blocked,
                struct credit_message *request);

/* Ignores an answer to nothing that was asked. */
void credit_accept(struct credit_accounts *accounts, const struct gid *source, const struct credit_message *answer,
                   uint64_t now);

/* The receiving side, which needs the worker's lock. Zero to begin with. */
struct credit_grants {
    struct credit_grant {
        struct gid address;
        uint8_t slot;
        uint32_t window;
        uint64_t counts_until;
    } list[CREDIT_GRANTS];
    uint64_t paused[(1 << 16) / 64]; /* by the low bits of the QP number */
};

/* Turns a request into its answer, which has the sender's share of `room` and says whether the named QP is paused. */
void credit_grant(struct credit_grants *grants, const struct gid *source, struct credit_message *request, uint32_t room,
                  uint64_t now);
void credit_pause(struct credit_grants *grants, uint32_t qp_number, bool paused);
