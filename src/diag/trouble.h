/* What explain.c remembers about one QP. The QP's lock covers it, and a reset clears it. */
#pragma once

#include "transport/qp.h"

struct trouble {
    bool explained;    /* a failure has been printed */
    bool disconnected; /* by the connection manager, or by a reset after use */
    char *failure;     /* the reason, kept for a peer that asks */
    uint64_t told;     /* a bit for each cause that has been printed without a failure */

    /* A cause that has been printed, and that explains a lack of answers until the QP accepts another packet. */
    char *silence_cause;
    uint64_t silence_accepted;

    /* For first_message.h. */
    bool first_message_checked;
    struct first_message *first_message;

    /* The RNR NAKs that one packet has met. */
    uint64_t refused_psn, refused_since;

    /* A drop that may be a harmless race, and is looked at again later. */
    struct suspicion *suspicion;
};
