/* Follows the PSNs of a connection, to find its resends, gaps, NAKs and stalls. */
#pragma once

#include "cli/trace/analysis.h"

/* requests.c */

/* Whether a request is so far from the flow's PSNs that the QP must have been connected anew. */
bool request_restarts(const struct flow *flow, const struct packet *packet);
void follow_request(struct analysis *analysis, struct flow *flow, struct sighting *sighting);

/* Once the MTU is known, so is the number of PSNs that each READ uses. */
void learn_mtu(struct flow *flow, uint32_t mtu);

/* Tells of the requests that are still unanswered at the end of the capture. */
void finish_requests(struct analysis *analysis, struct flow *flow);

/* responses.c */
void follow_response(struct analysis *analysis, struct flow *flow, struct sighting *sighting);

/* tid.c */

/* `flow` sent the data, and `requester` is the flow of its READ or NULL. */
void follow_tid_data(struct analysis *analysis, struct flow *flow, struct flow *requester, struct sighting *sighting);

/* `sink` sent the packet, which may hold a TID grant; `source` may be NULL. */
void follow_grant(struct analysis *analysis, struct flow *sink, struct flow *source, struct sighting *sighting);

/* Whether a request that repeats a PSN is a grant or a probe of its transfer, and so no resend. */
bool tid_request_goes_on(const struct flow *flow, const struct packet *request);

/* Whether a response at or past a TID message's PSN shows that all its data is in place. */
bool tid_is_finished(const struct message *message, const struct packet *response);

/* trouble.c */

/* Counts a resent packet. One that does not continue `burst` starts an event, which gives `cause`. */
void note_resend(struct analysis *analysis, struct flow *flow, struct sighting *sighting, struct burst *burst,
                 const char *cause);
void note_gap(struct analysis *analysis, struct flow *flow, struct sighting *sighting, uint32_t expected);
void note_late(struct analysis *analysis, struct flow *flow, struct sighting *sighting);

/* Ends a silence of `requester`'s work. A long one was a stall if an answer was owed, or if this is a resend. */
void note_activity(struct analysis *analysis, struct flow *requester, struct sighting *sighting, bool is_resend);
