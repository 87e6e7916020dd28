#include "preload/netlink/message.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* The attribute at `*offset`, which moves on to the next. NULL at the end, or if it does not fit the request. */
static const struct nlattr *next_attribute(const struct nlmsghdr *request, size_t *offset)
{
    if (*offset + NLA_HDRLEN > request->nlmsg_len)
        return NULL;
    const struct nlattr *attribute = (const void *)((const char *)request + *offset);
    if (attribute->nla_len < NLA_HDRLEN || *offset + attribute->nla_len > request->nlmsg_len)
        return NULL;
    *offset += NLA_ALIGN(attribute->nla_len);
    return attribute;
}

static const struct nlattr *find_attribute(const struct nlmsghdr *request, uint16_t type)
{
    size_t offset = NLMSG_HDRLEN;
    for (const struct nlattr *attribute; (attribute = next_attribute(request, &offset));)
        if ((attribute->nla_type & NLA_TYPE_MASK) == type)
            return attribute;
    return NULL;
}

bool request_is_well_formed(const struct nlmsghdr *request)
{
    size_t offset = NLMSG_HDRLEN;
    while (next_attribute(request, &offset))
        continue;
    return offset >= request->nlmsg_len;
}

bool request_has(const struct nlmsghdr *request, uint16_t type)
{
    return find_attribute(request, type);
}

bool request_u32(const struct nlmsghdr *request, uint16_t type, uint32_t *value)
{
    const struct nlattr *attribute = find_attribute(request, type);
    if (!attribute || attribute->nla_len < NLA_HDRLEN + sizeof *value)
        return false;
    memcpy(value, attribute + 1, sizeof *value);
    return true;
}

const char *request_string(const struct nlmsghdr *request, uint16_t type)
{
    const struct nlattr *attribute = find_attribute(request, type);
    if (!attribute || !memchr(attribute + 1, '\0', attribute->nla_len - NLA_HDRLEN))
        return NULL;
    return (const char *)(attribute + 1);
}

static bool make_room(struct reply *reply, size_t size)
{
    if (reply->length + size <= reply->capacity)
        return true;
    size_t capacity = 2 * (reply->length + size);
    char *bytes = realloc(reply->bytes, capacity);
    if (!bytes)
        return false;
    reply->bytes = bytes;
    reply->capacity = capacity;
    return true;
}

void reply_truncate(struct reply *reply, size_t length)
{
    if (reply->out_of_memory)
        return;
    struct nlmsghdr *header = (void *)(reply->bytes + reply->message);
    reply->length = length;
    header->nlmsg_len = (uint32_t)(length - reply->message);
}

/* Adds to the last message, with padding. */
static void append(struct reply *reply, const void *data, size_t size)
{
    size_t padded = NLMSG_ALIGN(size);

    if (reply->out_of_memory || !make_room(reply, padded)) {
        reply->out_of_memory = true;
        return;
    }
    memset(reply->bytes + reply->length, 0, padded);
    memcpy(reply->bytes + reply->length, data, size);
    reply_truncate(reply, reply->length + padded);
}

static void start(struct reply *reply, const struct nlmsghdr *request, uint16_t type, uint16_t flags)
{
    struct nlmsghdr header = {
        .nlmsg_type = type, .nlmsg_flags = flags, .nlmsg_seq = request->nlmsg_seq, .nlmsg_pid = reply->port};

    reply->message = reply->length;
    append(reply, &header, sizeof header);
}

void reply_start(struct reply *reply, const struct nlmsghdr *request)
{
    start(reply, request, request->nlmsg_type, request_is_dump(request) ? NLM_F_MULTI : 0);
}

void reply_done(struct reply *reply, const struct nlmsghdr *request)
{
    int error = 0;

    start(reply, request, NLMSG_DONE, NLM_F_MULTI);
    append(reply, &error, sizeof error);
}

/* NLM_F_CAPPED says that only the request's header comes back. */
void reply_error(struct reply *reply, const struct nlmsghdr *request, int error)
{
    struct nlmsgerr body = {.error = -error, .msg = *request};

    start(reply, request, NLMSG_ERROR, NLM_F_CAPPED);
    append(reply, &body, sizeof body);
}

void reply_put(struct reply *reply, uint16_t type, const void *data, size_t size)
{
    struct nlattr header = {.nla_len = (uint16_t)(NLA_HDRLEN + size), .nla_type = type};

    append(reply, &header, sizeof header);
    append(reply, data, size);
}

void reply_u8(struct reply *reply, uint16_t type, uint8_t value)
{
    reply_put(reply, type, &value, sizeof value);
}

void reply_u32(struct reply *reply, uint16_t type, uint32_t value)
{
    reply_put(reply, type, &value, sizeof value);
}

void reply_u64(struct reply *reply, uint16_t type, uint64_t value)
{
    reply_put(reply, type, &value, sizeof value);
}

void reply_string(struct reply *reply, uint16_t type, const char *text)
{
    reply_put(reply, type, text, strlen(text) + 1);
}

size_t reply_start_nest(struct reply *reply, uint16_t type)
{
    size_t nest = reply->length;
    reply_put(reply, type, "", 0);
    return nest;
}

void reply_end_nest(struct reply *reply, size_t nest)
{
    if (reply->out_of_memory)
        return;
    struct nlattr *header = (void *)(reply->bytes + nest);
    header->nla_len = (uint16_t)(reply->length - nest);
}
