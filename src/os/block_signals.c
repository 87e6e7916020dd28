#include "os/block_signals.h"

#include <errno.h>

#include "os/sys.h"

struct blocked_signals block_signals(void)
{
    struct blocked_signals blocked;
    sigset_t both;

    sigemptyset(&both);
    sigaddset(&both, SIGPIPE);
    sigaddset(&both, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &both, &blocked.mask);
    sigpending(&blocked.pending);
    return blocked;
}

void unblock_signals(const struct blocked_signals *blocked)
{
    int saved_errno = errno, raised = errno == EPIPE ? SIGPIPE : errno == EFBIG ? SIGXFSZ : 0;

    if (raised && !sigismember(&blocked->pending, raised)) {
        sigset_t just_this;
        sigemptyset(&just_this);
        sigaddset(&just_this, raised);
        syscall(SYS_rt_sigtimedwait, &just_this, NULL, &(struct timespec){0}, _NSIG / 8);
    }
    pthread_sigmask(SIG_SETMASK, &blocked->mask, NULL);
    errno = saved_errno;
}
