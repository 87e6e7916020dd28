/*
 * sim [--each-drop | --reach] [FIRST [COUNT]]: runs seeds. --each-drop repeats a short workload once for each packet,
 * losing it. --reach also fails unless the seeds met every rare case of TID RDMA and of the engine.
 */
#include <inttypes.h>
#include <stdio.h>

#include "sim.h"

static const char *program;
static uint64_t totals[COUNTER_COUNT], cases[CASE_COUNT], runs;

static const char *const case_names[] = {
#define X(name, text) text,
    ENGINE_CASES(X)
#undef X
};

// NOLINTBEGIN(bugprone-signal-handler): after a crash, the seed is worth the risk of printing it.
void seed_describe(uint64_t seed)
{
    fprintf(stderr, " at %" PRIu64 " ns", world.now);
    if (world.doomed)
        fprintf(stderr, " with packet %" PRIu64 " dropped", world.doomed);
    fprintf(stderr, "; repeat with: %s%s %" PRIu64 " 1\n", program, world.small ? " --each-drop" : "", seed);
}
// NOLINTEND(bugprone-signal-handler)

static void run(uint64_t seed, bool small, uint64_t doomed)
{
    world_run(seed, small, doomed);
    runs++;
    for (unsigned i = 0; i < COUNTER_COUNT; i++)
        totals[i] += world.counters[i];
    for (unsigned i = 0; i < CASE_COUNT; i++)
        cases[i] += world.cases[i];
}

static bool was_reached(const char *name, uint64_t count)
{
    if (!count)
        fprintf(stderr, "no seed reached %s\n", name);
    return count;
}

static bool reached_rare_cases(void)
{
    static const enum counter rare[] = {COUNTER_TID_RESYNCS, COUNTER_TID_GENERATION_WRAPS, COUNTER_TID_LOST_GRANTS,
                                        COUNTER_TID_FLOWS_EXHAUSTED};
    bool reached = true;

    for (size_t i = 0; i < ARRAY_SIZE(rare); i++)
        reached &= was_reached(counter_names[rare[i]], totals[rare[i]]);
    for (unsigned i = 0; i < CASE_COUNT; i++)
        reached &= was_reached(case_names[i], cases[i]);
    return reached;
}

int main(int argc, char **argv)
{
    bool each_drop = argc > 1 && strcmp(argv[1], "--each-drop") == 0;
    bool reach = argc > 1 && strcmp(argv[1], "--reach") == 0;
    int options = 1 + each_drop + reach;
    uint64_t first, count;

    program = argv[0];
    if (!seeds_parse(argc - options, argv + options, &first, &count)) {
        fprintf(stderr, "usage: %s [--each-drop | --reach] [FIRST [COUNT]]\n", program);
        return 2;
    }
    for (uint64_t seed = first; seed - first < count; seed++) {
        run(seed, each_drop, 0);
        for (uint64_t doomed = each_drop ? world.packets : 0; doomed; doomed--)
            run(seed, true, doomed);
    }
    printf("%" PRIu64 " runs of %" PRIu64 " seeds passed\n", runs, count);
    for (unsigned i = 0; i < COUNTER_COUNT; i++)
        if (totals[i])
            printf("%-28s %" PRIu64 "\n", counter_names[i], totals[i]);
    for (unsigned i = 0; i < CASE_COUNT; i++)
        printf("%-28s %" PRIu64 "\n", case_names[i], cases[i]);
    return reach && !reached_rare_cases();
}
