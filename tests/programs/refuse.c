/*
 * refuse WHAT,... PROGRAM [ARGUMENTS]: runs a program under seccomp, refusing system calls, ipv6 or the socket options
 * below.
 */
#include <netinet/udp.h>
#include <seccomp.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/check.h"

static const struct {
    const char *name;
    int level, option, error;
} options[] = {
    {"gso", SOL_UDP, UDP_SEGMENT, ENOPROTOOPT},
    {"gro", SOL_UDP, UDP_GRO, ENOPROTOOPT},
    {"steering", SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, ENOPROTOOPT},
    {"peek_offset", SOL_SOCKET, SO_PEEK_OFF, ENOPROTOOPT},
    {"ignore_steering", SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, 0},
    {"ignore_peek_offset", SOL_SOCKET, SO_PEEK_OFF, 0},
};

static int refuse(scmp_filter_ctx filter, const char *what)
{
    for (size_t i = 0; i < LENGTH_OF(options); i++)
        if (!strcmp(what, options[i].name))
            return seccomp_rule_add(filter, SCMP_ACT_ERRNO(options[i].error), SCMP_SYS(setsockopt), 2,
                                    SCMP_A1(SCMP_CMP_EQ, options[i].level, 0),
                                    SCMP_A2(SCMP_CMP_EQ, options[i].option, 0));
    if (!strcmp(what, "ipv6"))
        return seccomp_rule_add(filter, SCMP_ACT_ERRNO(EAFNOSUPPORT), SCMP_SYS(socket), 1,
                                SCMP_A0(SCMP_CMP_EQ, AF_INET6, 0));
    return seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), seccomp_syscall_resolve_name(what), 0);
}

int main(int argc, char **argv)
{
    scmp_filter_ctx filter = MUST(seccomp_init(SCMP_ACT_ALLOW));

    CHECK(argc > 2);
    for (const char *what; (what = strsep(&argv[1], ","));)
        CHECK_OK(refuse(filter, what));
    CHECK_OK(seccomp_load(filter));
    execvp(argv[2], argv + 2);
    FAIL("cannot run %s: %m", argv[2]);
}
