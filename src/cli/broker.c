#include "broker/broker.h"
#include "cli/command.h"

extern const struct command broker_command;

static int run_broker(int argc, char **argv)
{
    command_parse_settings(&broker_command, argc, argv);
    return broker_main();
}

/* The library starts it when it is needed. */
const struct command broker_command = {
    .name = "broker", .arguments = "", .settings = "port group log", .main = run_broker};
