/* Moves a fuzzer that uses sockets into a network namespace of its own, which has nothing but lo. */
#pragma once

#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "input.h"

enum { SKIPPED = 77 };

/* Before libFuzzer starts a thread, after which a user namespace could not be made. */
__attribute__((constructor)) static void isolate(void)
{
    if (unshare(CLONE_NEWNET) && unshare(CLONE_NEWUSER | CLONE_NEWNET)) {
        perror("cannot make a network namespace");
        exit(SKIPPED);
    }
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    REQUIRE(ioctl(fd, SIOCSIFFLAGS, &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP}) == 0);
    close(fd);
}
