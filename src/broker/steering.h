/* Having the kernel choose a member of an SO_REUSEPORT group by the slot that a packet is for. */
#pragma once

/* Gives `member`'s group the program for `count` members. Returns 0 or an errno. */
int steering_attach(int member, unsigned count);

/* Returns 0, EOPNOTSUPP where steering or descriptor stores do not work (gVisor, qemu-user), or the errno of a
 * shortage. */
int steering_check(void);
