/* Having the broker ready for a program whose sandbox will forbid new processes. */
#pragma once

#include <stdbool.h>

/*
 * Starts the broker if there is none, and has it stay while this process or any that it starts is alive. Returns false,
 * after saying why, only if the fabric is closed to us. Any other failure is left to the program, which may need no
 * broker. `arguments` are those of this process.
 */
bool reserve_broker(char **arguments);
