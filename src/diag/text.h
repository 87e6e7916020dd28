/* A message that is put together from parts, and the names that go into it. */
#pragma once

#include "transport/qp.h"

struct text {
    char bytes[1000]; /* zero to begin with; what does not fit is left out */
};

void text_add(struct text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* "1 byte", "2 bytes". */
void text_add_count(struct text *text, uint64_t count, const char *noun);

/* "SEND of 64 bytes (wr_id 7)". */
void text_add_request(struct text *text, const struct send_wqe *request);

/* "wr_id 7", in hexadecimal if it looks like a pointer. */
void text_add_id(struct text *text, uint64_t wr_id);

/* "QP 0x1a2b3 at 10.0.0.1". */
void text_add_qp(struct text *text, uint32_t number, const struct gid *address);

const char *status_name(enum ibv_wc_status status);
const char *service_name(uint8_t service);
const char *link_format_name(uint8_t format);
