/* The names of enumerators, in their order. People search for these texts, so they are the ones libibverbs returns. */
#include "base/util.h"
#include "preload/hook.h"

#define NAME_FUNCTION(function, ...)                                                                                   \
    EXPORT(const char *, function, unsigned value)                                                                     \
    {                                                                                                                  \
        static const char *const names[] = {__VA_ARGS__};                                                              \
        return value < ARRAY_SIZE(names) ? names[value] : "unknown";                                                   \
    }

NAME_FUNCTION(ibv_wc_status_str, "success", "local length error", "local QP operation error",
              "local EE context operation error", "local protection error", "Work Request Flushed Error",
              "memory management operation error", "bad response error", "local access error",
              "remote invalid request error", "remote access error", "remote operation error",
              "transport retry counter exceeded", "RNR retry counter exceeded", "local RDD violation error",
              "remote invalid RD request", "aborted error", "invalid EE context number", "invalid EE context state",
              "fatal error", "response timeout error", "general error", "TM error", "TM software rendezvous")

NAME_FUNCTION(ibv_event_type_str, "CQ error", "local work queue catastrophic error",
              "invalid request local work queue error", "local access violation work queue error",
              "communication established", "send queue drained", "path migrated", "path migration request error",
              "local catastrophic error", "port active", "port error", "LID change", "P_Key change", "SM change",
              "SRQ catastrophic error", "SRQ limit reached", "last WQE reached", "client reregistration",
              "GID table change", "WQ fatal", "Device link speed change")

NAME_FUNCTION(ibv_node_type_str, "unknown", "InfiniBand channel adapter", "InfiniBand switch", "InfiniBand router",
              "iWARP NIC", "usNIC", "usNIC UDP", "unspecified")

NAME_FUNCTION(ibv_port_state_str, "no state change (NOP)", "down", "init", "armed", "active", "active defer")
