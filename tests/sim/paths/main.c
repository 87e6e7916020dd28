/* sim_paths [FIRST [COUNT]]: checks progress and isolation on each seed, and the resends of all of them. */
#include <inttypes.h>
#include <stdio.h>

#include "paths.h"

static const char *program;
static struct plan plan;

// NOLINTBEGIN(bugprone-signal-handler): after a crash, the seed is worth the risk of printing it.
void seed_describe(uint64_t seed)
{
    fprintf(stderr, " at %" PRIu64 " ns, %s; repeat with: %s %" PRIu64 " 1\n", world.now,
            world.has_fates ? "with its fates" : "with every QP healthy", program, seed);
    plan_print(&plan);
}
// NOLINTEND(bugprone-signal-handler)

/* Far more than any seed needs. */
#define TIME_LIMIT MILLISECONDS(3600000)

static bool has_fate(enum connection_fate fate)
{
    for (unsigned i = 0; i < plan.connection_count; i++)
        if (plan.connections[i].fate == fate)
            return true;
    return false;
}

/* docs/simulator.md states this bound. A request that meets RNR NAKs is sent four times, where its twin goes once. */
static uint64_t latency_bound(const struct outcome *healthy, const struct outcome *failing)
{
    uint64_t queue = healthy->dropped || failing->dropped ? plan.queue : 0;
    uint64_t round_trip = 2 * (plan.delay + queue + plan_time_for(&plan, MAX_MTU));
    uint64_t silence = MILLISECONDS(plan.is_near ? 50 : 350);
    uint64_t factor = has_fate(CONNECTION_NOT_READY) ? 2 * (plan.attr.rnr_retry + 1U) : 4;

    return factor * healthy->worst_latency + silence + plan.connection_count * MICROSECONDS(200) + 32 * round_trip;
}

static void add_outcome(struct outcome *total, const struct outcome *outcome)
{
    total->packets += outcome->packets;
    total->dropped += outcome->dropped;
    for (unsigned i = 0; i < COUNTER_COUNT; i++)
        total->counters[i] += outcome->counters[i];
}

static double percent(uint64_t part, uint64_t whole)
{
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

/* A probe that repeats a packet is in two counters, so the second figure is an upper bound. */
static double print_resends(const char *name, const struct outcome *total)
{
    uint64_t resent = total->counters[COUNTER_RESENT_PACKETS];
    uint64_t probes = total->counters[COUNTER_PROBES] + total->counters[COUNTER_TID_PROBES];

    printf("%s: %" PRIu64 " packets, %.2f%% dropped, %.2f%% resent, %.2f%% with all probes\n", name, total->packets,
           percent(total->dropped, total->packets), percent(resent, total->packets),
           percent(resent + probes, total->packets));
    return percent(resent, total->packets);
}

int main(int argc, char **argv)
{
    struct outcome lossless = {0}, overflowed = {0};
    uint64_t first, count, locked_out = 0;

    program = argv[0];
    if (!seeds_parse(argc - 1, argv + 1, &first, &count)) {
        fprintf(stderr, "usage: %s [FIRST [COUNT]]\n", program);
        return 2;
    }
    for (uint64_t seed = first; seed - first < count; seed++) {
        seed_begin(seed);
        plan_make(&plan);
        struct outcome healthy = world_run(&plan, false, TIME_LIMIT), failing = world_run(&plan, true, TIME_LIMIT);
        REQUIRE(failing.worst_latency <= latency_bound(&healthy, &failing),
                "no isolation: a request took %" PRIu64 " us beside failing QPs, and %" PRIu64
                " us beside healthy ones",
                failing.worst_latency / 1000, healthy.worst_latency / 1000);
        add_outcome(healthy.dropped ? &overflowed : &lossless, &healthy);
        locked_out += healthy.locked_out + failing.locked_out;
    }
    printf("%" PRIu64 " seeds passed; %" PRIu64 " requests had every attempt dropped by a full queue\n", count,
           locked_out);
    print_resends("where a queue overflowed", &overflowed);
    /* A few seeds may all be short ones, in which the probes before the first answer weigh too much. */
    if (print_resends("with no loss", &lossless) < 1 || count < 100)
        return 0;
    fputs("too many packets were sent again though none was lost\n", stderr);
    return 1;
}
