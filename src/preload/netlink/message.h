/* Reading a netlink request's attributes, and writing the messages that answer it. */
#pragma once

#include <linux/netlink.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Clients read into one page. This is what Linux keeps to as well, its NLMSG_GOODSIZE. */
enum { MAX_MESSAGE_LENGTH = 3776 };

/* Messages back to back, each to be sent as a datagram. The caller frees `bytes`. */
struct reply {
    uint32_t port; /* of the socket that asked */
    char *bytes;
    size_t length, capacity;
    size_t message;     /* where the last one starts */
    bool out_of_memory; /* nothing more is added then */
};

/* Whether the attributes fill the request, and none runs past its end. The three functions after it need that. */
bool request_is_well_formed(const struct nlmsghdr *request);
bool request_has(const struct nlmsghdr *request, uint16_t type);
/* False, or NULL, if the attribute is missing or is not of this form. */
bool request_u32(const struct nlmsghdr *request, uint16_t type, uint32_t *value);
const char *request_string(const struct nlmsghdr *request, uint16_t type);

/* Linux takes either of NLM_F_DUMP's two bits for the whole. */
static inline bool request_is_dump(const struct nlmsghdr *request)
{
    return request->nlmsg_flags & NLM_F_DUMP;
}

/* Starts a message of the request's own type. */
void reply_start(struct reply *reply, const struct nlmsghdr *request);
void reply_done(struct reply *reply, const struct nlmsghdr *request);
/* `error` is an errno, or 0 for an acknowledgement. */
void reply_error(struct reply *reply, const struct nlmsghdr *request, int error);

/* These add an attribute to the last message. */
void reply_put(struct reply *reply, uint16_t type, const void *data, size_t size);
void reply_u8(struct reply *reply, uint16_t type, uint8_t value);
void reply_u32(struct reply *reply, uint16_t type, uint32_t value);
void reply_u64(struct reply *reply, uint16_t type, uint64_t value);
void reply_string(struct reply *reply, uint16_t type, const char *text);

/* The attributes between these two calls are nested in one. The second takes what the first returns. */
size_t reply_start_nest(struct reply *reply, uint16_t type);
void reply_end_nest(struct reply *reply, size_t nest);

/* Takes back what was added to the last message since the reply had this length. */
void reply_truncate(struct reply *reply, size_t length);
