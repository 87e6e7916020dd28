/*
 * `uroce run` reserves the broker for a program that may need it later, when its sandbox no longer lets it start one.
 * A reservation is a descriptor, and ends when that becomes readable or hangs up.
 */
#pragma once

#include <stdbool.h>

/* Takes over `fd`, which may be -1. */
void reservation_add(int fd);

bool reservations_any(void);
