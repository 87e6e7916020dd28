/* The invariant CRC of a frame. On RoCEv2 it also covers the IP and UDP headers, which a socket never shows. */
#pragma once

#include "wire/frame.h"

/* What the ICRC covers that `struct path` does not say. Over IPv4, don't-fragment is taken to be set. */
struct udp_fields {
    uint16_t source_port, destination_port;
    uint16_t ip_id;
};

/* A payload up to this size is summed in one pass with the headers, which costs less than a pass of its own. */
enum { ICRC_SHORT_PAYLOAD = 128 };

/* The CRC up to the frame's payload. Continue it with crc32.h up to the layout's `icrc`; store it little-endian. */
uint32_t icrc_begin(const struct path *path, const struct udp_fields *udp, const uint8_t *frame,
                    const struct frame_layout *layout);

/* Computes and stores the ICRC of a frame that is otherwise complete. */
void icrc_seal(const struct path *path, const struct udp_fields *udp, uint8_t *frame,
               const struct frame_layout *layout);

/*
 * Linux's rxe takes a FLUSH's headers for its payload too, so its ICRC covers them twice, and it drops a FLUSH whose
 * ICRC is right. The checks below accept either kind.
 */
void icrc_seal_like_rxe(const struct path *path, const struct udp_fields *udp, uint8_t *frame,
                        const struct frame_layout *layout);

/* Whether the ICRC is right for exactly these fields. */
bool icrc_matches(const struct path *path, const struct udp_fields *udp, const uint8_t *frame,
                  const struct frame_layout *layout);

/*
 * Whether the ICRC is right for some IPv4 Identification, which then replaces the guess in `udp`. A wrong guess
 * costs time and leaves 16 bits of checking instead of 32.
 */
bool icrc_check(const struct path *path, struct udp_fields *udp, const uint8_t *frame,
                const struct frame_layout *layout);

/* The same for a frame that is no FLUSH. It copies the payload to `to` in the same pass, even if the ICRC is wrong. */
bool icrc_check_and_copy(const struct path *path, struct udp_fields *udp, const uint8_t *frame,
                         const struct frame_layout *layout, uint8_t *to);
