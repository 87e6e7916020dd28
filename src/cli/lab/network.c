#include "cli/lab/network.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/if.h>
#include <linux/if_ether.h>
#include <linux/pkt_cls.h>
#include <linux/pkt_sched.h>
#include <linux/rtnetlink.h>
#include <linux/veth.h>
#include <stddef.h>
#include <unistd.h>

#include "cli/lab/files.h"
#include "cli/lab/host.h"
#include "cli/lab/netlink.h"
#include "cli/lab/refusal.h"

enum { LOOPBACK_INDEX = 1, PREFIX_LENGTH = 24 };

/*
 * We choose the indexes, so none has to be looked up. They lie above those of the tunnels that some kernels put in
 * every namespace. The ends of a veth differ, or Linux would take up to a second to notice its carrier.
 */
static int rail_index(unsigned rail)
{
    return 100 + (int)rail;
}

static int port_index(unsigned host, unsigned rail)
{
    return 1000 + (int)(host * LAB_MAX_RAILS + rail);
}

static uint32_t address_of(unsigned host, unsigned rail)
{
    return htonl(LAB_SUBNET << 16 | rail << 8 | host);
}

/* The last byte is the host, by which a partition tells senders apart. */
static void put_mac(struct nlmsghdr *request, uint16_t type, unsigned host, unsigned rail)
{
    const uint8_t mac[ETH_ALEN] = {0x02, 0x75, 0x72, 0, (uint8_t)rail, (uint8_t)host};
    mnl_attr_put(request, type, sizeof mac, mac);
}

static struct nlmsghdr *begin_link(struct netlink *netlink, uint16_t flags, int index, bool up)
{
    const struct ifinfomsg link = {.ifi_index = index, .ifi_flags = up ? IFF_UP : 0, .ifi_change = IFF_UP};
    return netlink_begin(netlink, RTM_NEWLINK, flags, &link, sizeof link);
}

static void set_link(struct netlink *netlink, int index, bool up)
{
    begin_link(netlink, 0, index, up);
    lab_require(netlink_finish(netlink, NULL, NULL), "change a link of the lab");
}

/* With more queues, a link takes longer to make for each processor that the machine has. */
static void describe_link(struct nlmsghdr *request, const struct lab *lab, unsigned host, unsigned rail)
{
    char name[IFNAMSIZ];

    if (host)
        snprintf(name, sizeof name, "host%u-rail%u", (uint8_t)host, (uint8_t)rail);
    else
        snprintf(name, sizeof name, "rail%u", rail);
    mnl_attr_put_strz(request, IFLA_IFNAME, name);
    mnl_attr_put_u32(request, IFLA_MTU, lab->mtu);
    mnl_attr_put_u32(request, IFLA_NUM_TX_QUEUES, 1);
    mnl_attr_put_u32(request, IFLA_NUM_RX_QUEUES, 1);
}

static void add_bridge(struct netlink *netlink, const struct lab *lab, unsigned rail)
{
    struct nlmsghdr *request = begin_link(netlink, NLM_F_CREATE | NLM_F_EXCL, rail_index(rail), true);

    describe_link(request, lab, SWITCH, rail);
    struct nlattr *info = mnl_attr_nest_start(request, IFLA_LINKINFO);
    mnl_attr_put_strz(request, IFLA_INFO_KIND, "bridge");
    struct nlattr *data = mnl_attr_nest_start(request, IFLA_INFO_DATA);
    mnl_attr_put_u8(request, IFLA_BR_MCAST_SNOOPING, 0);
    mnl_attr_nest_end(request, data);
    mnl_attr_nest_end(request, info);
    lab_require(netlink_finish(netlink, NULL, NULL), "make a bridge for the lab");
}

static void add_cable(struct netlink *netlink, const struct lab *lab, unsigned host, unsigned rail)
{
    struct nlmsghdr *request = begin_link(netlink, NLM_F_CREATE | NLM_F_EXCL, port_index(host, rail), true);

    describe_link(request, lab, host, rail);
    mnl_attr_put_u32(request, IFLA_MASTER, (uint32_t)rail_index(rail));
    struct nlattr *info = mnl_attr_nest_start(request, IFLA_LINKINFO);
    mnl_attr_put_strz(request, IFLA_INFO_KIND, "veth");
    struct nlattr *data = mnl_attr_nest_start(request, IFLA_INFO_DATA);
    struct nlattr *peer = mnl_attr_nest_start(request, VETH_INFO_PEER);
    struct ifinfomsg *far_end = mnl_nlmsg_put_extra_header(request, sizeof *far_end);
    far_end->ifi_index = rail_index(rail);
    describe_link(request, lab, SWITCH, rail);
    put_mac(request, IFLA_ADDRESS, host, rail);
    mnl_attr_put_u32(request, IFLA_NET_NS_FD, (uint32_t)lab->namespaces[host][NAMESPACE_NET]);
    mnl_attr_nest_end(request, peer);
    mnl_attr_nest_end(request, data);
    mnl_attr_nest_end(request, info);
    lab_require(netlink_finish(netlink, NULL, NULL), "make a veth pair for the lab");
}

/* Otherwise the bridge would copy packets to every host until the one that they are for has sent something. */
static void add_forwarding_entry(struct netlink *netlink, unsigned host, unsigned rail)
{
    const struct ndmsg entry = {.ndm_family = AF_BRIDGE,
                                .ndm_ifindex = port_index(host, rail),
                                .ndm_state = NUD_NOARP,
                                .ndm_flags = NTF_MASTER};

    put_mac(netlink_begin(netlink, RTM_NEWNEIGH, NLM_F_CREATE, &entry, sizeof entry), NDA_LLADDR, host, rail);
    lab_require(netlink_finish(netlink, NULL, NULL), "tell a bridge of a host");
}

static void add_address(struct netlink *netlink, unsigned host, unsigned rail)
{
    const struct ifaddrmsg address = {
        .ifa_family = AF_INET, .ifa_prefixlen = PREFIX_LENGTH, .ifa_index = (uint32_t)rail_index(rail)};
    struct nlmsghdr *request = netlink_begin(netlink, RTM_NEWADDR, NLM_F_CREATE, &address, sizeof address);

    mnl_attr_put_u32(request, IFA_LOCAL, address_of(host, rail));
    mnl_attr_put_u32(request, IFA_BROADCAST, address_of(UINT8_MAX, rail));
    lab_require(netlink_finish(netlink, NULL, NULL), "give a host its address");
}

static int read_is_up(const struct nlmsghdr *reply, void *is_up)
{
    const struct nlattr *attribute;

    mnl_attr_for_each(attribute, reply, sizeof(struct ifinfomsg))
    {
        if (mnl_attr_get_type(attribute) == IFLA_OPERSTATE)
            *(bool *)is_up = mnl_attr_get_u8(attribute) == IF_OPER_UP;
    }
    return MNL_CB_OK;
}

/* Linux acts on a change of carrier from a work queue, and until then the link drops packets. */
static void await_link(struct netlink *netlink, int index, bool up)
{
    for (bool is_up = !up;; usleep(200)) {
        netlink_begin(netlink, RTM_GETLINK, 0, &(struct ifinfomsg){.ifi_index = index}, sizeof(struct ifinfomsg));
        lab_require(netlink_finish(netlink, read_is_up, &is_up), "examine a link of the lab");
        if (is_up == up)
            return;
    }
}

static void open_on(struct netlink *netlink, const struct lab *lab, unsigned host)
{
    host_enter_network(lab, host);
    netlink_open(netlink);
}

void network_start_loopback(void)
{
    struct netlink netlink;

    netlink_open(&netlink);
    set_link(&netlink, LOOPBACK_INDEX, true);
    netlink_close(&netlink);
}

/* Each new IPv6 interface would announce itself to all the others, and take neighbour entries. lo keeps its ::1. */
static void keep_to_ipv4(void)
{
    static const char path[] = "/proc/sys/net/ipv6/conf/default/disable_ipv6";
    if (access(path, F_OK) == 0)
        write_file(path, 0, "1");
}

static void plug_in(struct netlink *at_switch, const struct lab *lab, unsigned host)
{
    struct netlink at_host;

    open_on(&at_host, lab, host);
    keep_to_ipv4();
    write_file("/proc/sys/net/ipv4/ping_group_range", 0, "%u %u", getegid(), getegid());
    set_link(&at_host, LOOPBACK_INDEX, true);
    for (unsigned rail = 0; rail < lab->rails; rail++) {
        add_cable(at_switch, lab, host, rail);
        add_forwarding_entry(at_switch, host, rail);
        add_address(&at_host, host, rail);
        set_link(&at_host, rail_index(rail), true);
    }
    netlink_close(&at_host);
}

static void await_port(const struct lab *lab, unsigned host, unsigned rail, bool up)
{
    struct netlink netlink;

    open_on(&netlink, lab, host);
    await_link(&netlink, rail_index(rail), up);
    netlink_close(&netlink);
    open_on(&netlink, lab, SWITCH);
    await_link(&netlink, port_index(host, rail), up);
    netlink_close(&netlink);
}

void network_create(const struct lab *lab)
{
    struct netlink netlink;

    open_on(&netlink, lab, SWITCH);
    keep_to_ipv4();
    for (unsigned rail = 0; rail < lab->rails; rail++)
        add_bridge(&netlink, lab, rail);
    for (unsigned host = 1; host <= lab->hosts; host++)
        plug_in(&netlink, lab, host);
    netlink_close(&netlink);
    for (unsigned host = 1; host <= lab->hosts; host++)
        for (unsigned rail = 0; rail < lab->rails; rail++)
            await_port(lab, host, rail, true);
}

static void add_neighbour(struct netlink *netlink, unsigned peer, unsigned rail)
{
    const struct ndmsg entry = {.ndm_family = AF_INET, .ndm_ifindex = rail_index(rail), .ndm_state = NUD_PERMANENT};
    struct nlmsghdr *request = netlink_begin(netlink, RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, &entry, sizeof entry);

    mnl_attr_put_u32(request, NDA_DST, address_of(peer, rail));
    put_mac(request, NDA_LLADDR, peer, rail);
    /* In root's lab a program may have deleted the interface. */
    lab_require(netlink_finish(netlink, NULL, NULL) || errno == ENODEV, "add a neighbour entry");
}

void network_add_neighbours(const struct lab *lab, unsigned host)
{
    struct netlink netlink;

    open_on(&netlink, lab, host);
    for (unsigned rail = 0; rail < lab->rails; rail++)
        for (unsigned peer = 1; peer <= lab->hosts; peer++)
            if (peer != host)
                add_neighbour(&netlink, peer, rail);
    netlink_close(&netlink);
}

void network_set_port(const struct lab *lab, unsigned host, unsigned rail, bool up)
{
    struct netlink netlink;

    /* In root's lab a program may have taken the host's own end down. */
    if (up) {
        open_on(&netlink, lab, host);
        set_link(&netlink, rail_index(rail), true);
        netlink_close(&netlink);
    }
    open_on(&netlink, lab, SWITCH);
    set_link(&netlink, port_index(host, rail), up);
    netlink_close(&netlink);
    await_port(lab, host, rail, up);
}

static uint16_t compile_filter(const struct lab *lab, unsigned host, struct sock_filter *program)
{
    struct sock_filter *next = program;

    *next++ = (struct sock_filter)BPF_STMT(BPF_LD | BPF_B | BPF_ABS, offsetof(struct ethhdr, h_source[ETH_ALEN - 1]));
    for (unsigned peer = 1; peer <= lab->hosts; peer++) {
        if (!lab->state->cut[host][peer])
            continue;
        *next++ = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, peer, 0, 1);
        *next++ = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, TC_ACT_SHOT);
    }
    *next++ = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, TC_ACT_OK);
    return (uint16_t)(next - program);
}

static void set_filter(struct netlink *netlink, int index, const struct sock_filter *program, uint16_t length)
{
    const struct tcmsg hook = {
        .tcm_ifindex = index, .tcm_handle = TC_H_MAKE(TC_H_CLSACT, 0), .tcm_parent = TC_H_CLSACT};
    const struct tcmsg filter = {.tcm_ifindex = index,
                                 .tcm_handle = 1,
                                 .tcm_parent = TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_EGRESS),
                                 .tcm_info = TC_H_MAKE(1 << 16, htons(ETH_P_ALL))};

    struct nlmsghdr *request = netlink_begin(netlink, RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &hook, sizeof hook);
    mnl_attr_put_strz(request, TCA_KIND, "clsact");
    bool done = netlink_finish(netlink, NULL, NULL) || errno == EEXIST;
    if (done) {
        request = netlink_begin(netlink, RTM_NEWTFILTER, NLM_F_CREATE | NLM_F_REPLACE, &filter, sizeof filter);
        mnl_attr_put_strz(request, TCA_KIND, "bpf");
        struct nlattr *options = mnl_attr_nest_start(request, TCA_OPTIONS);
        mnl_attr_put_u16(request, TCA_BPF_OPS_LEN, length);
        mnl_attr_put(request, TCA_BPF_OPS, length * sizeof *program, program);
        mnl_attr_put_u32(request, TCA_BPF_FLAGS, TCA_BPF_FLAG_ACT_DIRECT);
        mnl_attr_nest_end(request, options);
        done = netlink_finish(netlink, NULL, NULL);
    }
    /* That is Linux's word for a kind of filter that it does not have. */
    if (!done && errno == ENOENT)
        errno = EOPNOTSUPP;
    lab_require(done, "filter a link of the lab");
}

/* The packets are dropped as they leave the bridge, so the sender gets no error, and multicast is cut too. */
void network_filter(const struct lab *lab, unsigned host)
{
    struct sock_filter program[2 * LAB_MAX_HOSTS + 2];
    uint16_t length = compile_filter(lab, host, program);
    struct netlink netlink;

    open_on(&netlink, lab, SWITCH);
    for (unsigned rail = 0; rail < lab->rails; rail++)
        set_filter(&netlink, port_index(host, rail), program, length);
    netlink_close(&netlink);
}
