#include "os/datagram.h"

#include "os/descriptor.h"
#include "os/netdev.h"
#include "os/sys.h"

void datagram_add_control(struct msghdr *message, int level, int type, const void *value, size_t size)
{
    struct cmsghdr *header = (void *)((char *)message->msg_control + message->msg_controllen);
    memset(header, 0, CMSG_SPACE(size));
    *header = (struct cmsghdr){.cmsg_len = CMSG_LEN(size), .cmsg_level = level, .cmsg_type = type};
    memcpy(CMSG_DATA(header), value, size);
    message->msg_controllen += CMSG_SPACE(size);
}

void datagram_choose_interface(struct msghdr *message, const struct gid *source, unsigned interface)
{
    if (gid_is_ipv4(source)) {
        struct in_pktinfo info = {.ipi_ifindex = (int)interface};
        memcpy(&info.ipi_spec_dst, source->raw + 12, sizeof info.ipi_spec_dst);
        datagram_add_control(message, IPPROTO_IP, IP_PKTINFO, &info, sizeof info);
    } else {
        struct in6_pktinfo info = {.ipi6_ifindex = interface};
        memcpy(&info.ipi6_addr, source, sizeof info.ipi6_addr);
        datagram_add_control(message, IPPROTO_IPV6, IPV6_PKTINFO, &info, sizeof info);
    }
}

unsigned datagram_arrival_interface(const struct cmsghdr *header)
{
    if (header->cmsg_level == IPPROTO_IP && header->cmsg_type == IP_PKTINFO)
        return (unsigned)((const struct in_pktinfo *)CMSG_DATA(header))->ipi_ifindex;
    if (header->cmsg_level == IPPROTO_IPV6 && header->cmsg_type == IPV6_PKTINFO)
        return ((const struct in6_pktinfo *)CMSG_DATA(header))->ipi6_ifindex;
    return 0;
}

/*
 * Bound to the source address, the socket would take packets away from the one that receives. So it is bound to an
 * interface-local group, which ties it to the interface and which no packet from the network can reach.
 */
int datagram_open_ipv6_sender(unsigned interface, uint16_t port)
{
    static const struct gid reserved_group = {{0xff, 0x01}};
    struct sockaddr_storage address;
    socklen_t size = gid_to_sockaddr(&address, &reserved_group, port, interface);

    int fd = descriptor_adopt(sys_socket(AF_INET6, SOCK_DGRAM | SOCK_NONBLOCK, 0));
    if (fd >= 0 && syscall(SYS_setsockopt, fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
        syscall(SYS_setsockopt, fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, &(int){IPV6_PMTUDISC_DO}, sizeof(int)) == 0 &&
        syscall(SYS_bind, fd, &address, size) == 0)
        return fd;
    descriptor_close(fd);
    return -1;
}
