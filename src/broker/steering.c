#include "broker/steering.h"

#include <errno.h>
#include <linux/filter.h>
#include <netinet/in.h>

#include "base/util.h"
#include "broker/fd_store.h"
#include "os/descriptor.h"
#include "os/retry.h"
#include "os/sys.h"
#include "wire/frame.h"

/* The kernel picks a member at random for a number past the end, so those go to the broker. */
int steering_attach(int member, unsigned count)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_B | BPF_ABS, FRAME_SLOT_OFFSET),
        BPF_JUMP(BPF_JMP | BPF_JGE | BPF_K, count, 1, 0),
        BPF_STMT(BPF_RET | BPF_A, 0),
        BPF_STMT(BPF_RET | BPF_K, 0),
    };
    struct sock_fprog program = {.len = ARRAY_SIZE(code), .filter = code};
    return setsockopt(member, SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, &program, sizeof program) ? errno : 0;
}

/* gVisor accepts options that it does not have, so only the result tells. */
static int check_store(int member)
{
    int store = fd_store_create();
    int error = store < 0 ? errno : fd_store_append(store, member);
    int copy = error ? -1 : fd_store_copy(store, 0);

    if (!error && copy < 0)
        error = errno;
    if (!error && (fd_store_count(store) != 1 || is_fd_store(copy)))
        error = EOPNOTSUPP;
    descriptor_close(copy);
    descriptor_close(store);
    return error;
}

int steering_check(void)
{
    int member = sys_socket(AF_INET, SOCK_DGRAM, 0);
    if (member < 0)
        return errno;
    setsockopt(member, SOL_SOCKET, SO_REUSEPORT, &(int){1}, sizeof(int));
    int error = steering_attach(member, 1);
    if (!error)
        error = check_store(member);
    descriptor_close(member);
    return !error || is_shortage(error) ? error : EOPNOTSUPP;
}
