/* InfiniBand's codes for speeds and static rates. */
#include "preload/speed.h"

#include "base/util.h"
#include "preload/hook.h"

struct port_speed port_speed(const struct ibv_port_attr *attr)
{
    /* Both codes have one bit set, and these tables go by its position. */
    static const unsigned widths[8] = {1, 4, 8, 12, 2, 1, 1, 1};
    static const struct port_speed lanes[8] = {
        {1, 2500, "SDR"},  {1, 5000, "DDR"},  {1, 10000, "QDR"}, {1, 10000, "FDR10"},
        {1, 14000, "FDR"}, {1, 25000, "EDR"}, {1, 50000, "HDR"}, {1, 100000, "NDR"},
    };
    struct port_speed speed = lanes[__builtin_ctz(attr->active_speed ?: 1)];
    speed.lanes = widths[__builtin_ctz(attr->active_width ?: 1)];
    speed.megabits *= speed.lanes;
    return speed;
}

/* Indexed by enum ibv_rate. A multiple is of 2.5 Gb/s, and -1 where the rate has none. */
static const struct {
    int multiple, megabits;
} rates[] = {
    {-1, -1},      {-1, -1},      {1, 2500},     {4, 10000},     {12, 30000},  {2, 5000},   {8, 20000},
    {16, 40000},   {24, 60000},   {32, 80000},   {48, 120000},   {-1, 14062},  {-1, 56250}, {-1, 112500},
    {-1, 168750},  {-1, 25781},   {-1, 103125},  {-1, 206250},   {-1, 309375}, {11, 28125}, {20, 53125},
    {160, 425000}, {240, 637500}, {320, 850000}, {480, 1275000},
};

EXPORT(int, ibv_rate_to_mult, unsigned rate)
{
    return rate < ARRAY_SIZE(rates) ? rates[rate].multiple : -1;
}

EXPORT(int, ibv_rate_to_mbps, unsigned rate)
{
    return rate < ARRAY_SIZE(rates) ? rates[rate].megabits : -1;
}

EXPORT(unsigned, mult_to_ibv_rate, int multiple)
{
    for (unsigned rate = 0; rate < ARRAY_SIZE(rates); rate++)
        if (rates[rate].multiple == multiple)
            return rate;
    return IBV_RATE_MAX;
}

EXPORT(unsigned, mbps_to_ibv_rate, int megabits)
{
    for (unsigned rate = 0; rate < ARRAY_SIZE(rates); rate++)
        if (rates[rate].megabits == megabits)
            return rate;
    return IBV_RATE_MAX;
}
