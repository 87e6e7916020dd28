#include "seed.h"

#include <inttypes.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

uint64_t sim_random;
static uint64_t current;

// NOLINTBEGIN(bugprone-signal-handler): after a crash, the seed is worth the risk of printing it.
static void print_seed(void)
{
    fprintf(stderr, "seed %" PRIu64 " failed", current);
    seed_describe(current);
}

static void on_crash(int number)
{
    print_seed();
    signal(number, SIG_DFL);
    raise(number);
}
// NOLINTEND(bugprone-signal-handler)

void sim_fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    print_seed();
    _Exit(1);
}

void seed_begin(uint64_t seed)
{
    current = sim_random = seed;
    signal(SIGABRT, on_crash);
    signal(SIGSEGV, on_crash);
}

static bool parse_number(const char *text, uint64_t *number)
{
    char *end;
    *number = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end;
}

bool seeds_parse(int argc, char **argv, uint64_t *first, uint64_t *count)
{
    *first = 1;
    *count = argc ? 1 : 300;
    return argc <= 2 && (argc < 1 || parse_number(argv[0], first)) && (argc < 2 || parse_number(argv[1], count));
}
