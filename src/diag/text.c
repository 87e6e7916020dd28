#include "diag/text.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "link/fault/verb.h"
#include "os/log.h"

void text_add(struct text *text, const char *format, ...)
{
    size_t used = strlen(text->bytes);
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text->bytes + used, sizeof text->bytes - used, format, arguments);
    va_end(arguments);
}

void text_add_count(struct text *text, uint64_t count, const char *noun)
{
    text_add(text, "%" PRIu64 " %s%s", count, noun, count == 1 ? "" : "s");
}

void text_add_id(struct text *text, uint64_t wr_id)
{
    text_add(text, wr_id > UINT32_MAX ? "wr_id %#" PRIx64 : "wr_id %" PRIu64, wr_id);
}

void text_add_request(struct text *text, const struct send_wqe *request)
{
    text_add(text, "%s", wr_table[request->opcode].name);
    if (!(wr_table[request->opcode].traits & WR_LOCAL)) {
        text_add(text, " of ");
        text_add_count(text, request->length, "byte");
    }
    text_add(text, " (");
    text_add_id(text, request->wr_id);
    text_add(text, ")");
}

void text_add_qp(struct text *text, uint32_t number, const struct gid *address)
{
    text_add(text, "QP 0x%x at %s", number, gid_text(address).text);
}

const char *status_name(enum ibv_wc_status status)
{
    return (unsigned)status < WC_STATUS_COUNT ? wc_status_name(status) : "an error";
}

const char *service_name(uint8_t service)
{
    static const char *const names[8] = {"RC", "UC", "RD", "UD", "CNP", "XRC", "vendor-specific", "vendor-specific"};
    return names[service >> 5];
}

const char *link_format_name(uint8_t format)
{
    if (format == LINK_ROCE)
        return "roce";
    return format == LINK_IB ? "ib" : "opa";
}
