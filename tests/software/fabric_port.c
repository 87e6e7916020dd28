/*
 * fabric_port msg|rdm ADDRESS PORT...: opens a libfabric server for each port, and prints where each listens. A port
 * that begins with ? is only asked about. With rdm, the last server then sends the first a message, at the address and
 * port that it was given.
 */
#include <netdb.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MUST(call) must(call, #call)

struct server {
    struct fid_ep *endpoint;
    struct fid_av *addresses;
    struct fid_cq *completions;
};

static void must(long result, const char *call)
{
    if (result) {
        fprintf(stderr, "%s: %ld\n", call, result);
        exit(1);
    }
}

static void print_name(fid_t endpoint)
{
    struct sockaddr_storage name;
    size_t size = sizeof name;
    char host[NI_MAXHOST], port[NI_MAXSERV];
    MUST(fi_getname(endpoint, &name, &size));
    MUST(getnameinfo((void *)&name, size, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV));
    printf("%s %s\n", host, port);
}

static struct fi_info *ask(enum fi_ep_type type, const char *address, const char *port)
{
    struct fi_info *hints = fi_allocinfo(), *info;
    hints->caps = FI_MSG;
    hints->addr_format = strchr(address, ':') ? FI_SOCKADDR_IN6 : FI_SOCKADDR_IN;
    hints->ep_attr->type = type;
    hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_VIRT_ADDR;
    hints->fabric_attr->prov_name = strdup(type == FI_EP_MSG ? "verbs" : "verbs;ofi_rxm");
    MUST(fi_getinfo(FI_VERSION(1, 17), address, port, FI_SOURCE, hints, &info));
    fi_freeinfo(hints);
    return info;
}

static void listen_for_connections(struct fid_fabric *fabric, struct fi_info *info)
{
    struct fid_eq *events;
    struct fid_pep *listener;
    MUST(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    MUST(fi_passive_ep(fabric, info, &listener, NULL));
    MUST(fi_pep_bind(listener, &events->fid, 0));
    MUST(fi_listen(listener));
    print_name(&listener->fid);
}

static struct server listen_for_datagrams(struct fid_fabric *fabric, struct fi_info *info)
{
    struct server server;
    struct fid_domain *domain;
    MUST(fi_domain(fabric, info, &domain, NULL));
    MUST(fi_av_open(domain, &(struct fi_av_attr){0}, &server.addresses, NULL));
    MUST(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &server.completions, NULL));
    MUST(fi_endpoint(domain, info, &server.endpoint, NULL));
    MUST(fi_ep_bind(server.endpoint, &server.addresses->fid, 0));
    MUST(fi_ep_bind(server.endpoint, &server.completions->fid, FI_SEND | FI_RECV));
    MUST(fi_enable(server.endpoint));
    print_name(&server.endpoint->fid);
    return server;
}

static void send_greeting(struct server from, struct server to, const char *address, const char *port)
{
    struct addrinfo *found;
    fi_addr_t destination;
    char received[8] = "";
    MUST(getaddrinfo(address, port, NULL, &found));
    MUST(fi_av_insert(from.addresses, found->ai_addr, 1, &destination, 0, NULL) != 1);
    freeaddrinfo(found);
    MUST(fi_recv(to.endpoint, received, sizeof received, NULL, FI_ADDR_UNSPEC, NULL));

    struct fi_cq_entry entry;
    for (ssize_t unsent = 1; fi_cq_read(to.completions, &entry, 1) != 1; usleep(1000)) {
        if (unsent)
            unsent = fi_inject(from.endpoint, "hello", sizeof "hello", destination);
        fi_cq_read(from.completions, &entry, 1);
    }
    puts(received);
}

int main(int argc, char **argv)
{
    MUST(argc < 4);
    enum fi_ep_type type = strcmp(argv[1], "msg") == 0 ? FI_EP_MSG : FI_EP_RDM;
    struct server first = {0}, last = {0};

    for (int i = 3; i < argc; i++) {
        struct fi_info *info = ask(type, argv[2], argv[i] + strspn(argv[i], "?"));
        if (argv[i][0] == '?')
            continue;
        struct fid_fabric *fabric;
        MUST(fi_fabric(info->fabric_attr, &fabric, NULL));
        if (type == FI_EP_MSG)
            listen_for_connections(fabric, info);
        else
            last = listen_for_datagrams(fabric, info);
        if (i == 3)
            first = last;
    }
    fflush(stdout);
    if (first.endpoint)
        send_greeting(last, first, argv[2], argv[3]);
    return 0;
}
