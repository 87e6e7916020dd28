/*
 * `uroce run` reserves the broker for a program that may need it later, when its sandbox no longer lets it start one.
 * A reservation lasts as long as a process.
 */
#pragma once

#include <stdbool.h>

/* Puts RESERVATION_VARIABLE into the caller's environment, by which `reservation_renew` will know its descendants. */
void reservation_mark_environment(void);

/* Takes over a pidfd, which is -1 where the kernel has none. */
void reservation_add(int pidfd);

bool reservations_any(void);

/* Whether the last reservation is known to have ended. */
bool reservations_are_over(void);

/* Looks for a process that such a program has left behind, as a daemon does, and reserves the broker for that one. */
bool reservation_renew(void);
