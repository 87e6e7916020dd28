/* What ibv_query_device reports. Counts of objects are for one process. */
#pragma once

enum {
    LIMIT_QP = 32768,
    LIMIT_QP_WR = 32768,
    LIMIT_INLINE = 1024,
    LIMIT_CQ = 65536,
    LIMIT_CQE = (1 << 22) - 1,
    LIMIT_MR = 1 << 20,
    LIMIT_MW = 1 << 19,
    LIMIT_PD = 1 << 16,
    LIMIT_AH = 1 << 20,
    LIMIT_SRQ = 1 << 16,
    LIMIT_SRQ_WR = 32768,
    LIMIT_DEVICE_MEMORY = 1 << 20,
    LIMIT_OTHER = 1 << 16,
    COMPLETION_VECTORS = 8,
};
