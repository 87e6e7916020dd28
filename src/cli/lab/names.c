#include "cli/lab/names.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/command.h"

const struct lab_state *lab_view(void)
{
    static const struct lab_state *view;
    int fd = view ? -1 : lab_open_state();

    if (fd >= 0) {
        view = mmap(NULL, sizeof *view, PROT_READ, MAP_SHARED, fd, 0);
        require(view != MAP_FAILED, "read the lab's state");
        close(fd);
    }
    return view;
}

const struct lab_state *lab_view_for(const char *what)
{
    if (lab_view())
        return lab_view();
    complain("%s works only inside a lab; start one with 'uroce lab'", what);
    exit(EXIT_USAGE);
}

unsigned lab_own_host(void)
{
    char name[sizeof "host250"] = "";
    gethostname(name, sizeof name - 1);
    return (unsigned)strtoul(name + strlen("host"), NULL, 10);
}

/* The lab's /etc/hosts has every name, and no other source is asked. */
static uint32_t address_of(const char *name)
{
    struct addrinfo *found;
    if (getaddrinfo(name, NULL, &(struct addrinfo){.ai_family = AF_INET}, &found) != 0)
        return 0;
    uint32_t address = ntohl(((struct sockaddr_in *)found->ai_addr)->sin_addr.s_addr);
    freeaddrinfo(found);
    return address;
}

unsigned lab_find_host(const struct lab_state *state, const char *name)
{
    uint32_t address = address_of(name);
    unsigned host = address & 0xff, rail = address >> 8 & 0xff;

    if (address >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET)
        return lab_own_host();
    if (address >> 16 == LAB_SUBNET && rail < state->rails && host >= 1 && host <= state->hosts)
        return host;
    complain("there is no host '%s'; this lab has host1 to host%u", name, state->hosts);
    return 0;
}
