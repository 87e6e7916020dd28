#include "os/block_signals.h"

#include <errno.h>

#include "os/sys.h"

struct muffle muffle_begin(void)
{
    struct muffle muffle;
    sigset_t both;

    sigemptyset(&both);
    sigaddset(&both, SIGPIPE);
    sigaddset(&both, SIGXFSZ);
    pthread_sigmask(SIG_BLOCK, &both, &muffle.mask);
    sigpending(&muffle.pending);
    return muffle;
}

void muffle_end(const struct muffle *muffle)
{
    int saved_errno = errno, raised = errno == EPIPE ? SIGPIPE : errno == EFBIG ? SIGXFSZ : 0;

    if (raised && !sigismember(&muffle->pending, raised)) {
        sigset_t just_this;
        sigemptyset(&just_this);
        sigaddset(&just_this, raised);
        syscall(SYS_rt_sigtimedwait, &just_this, NULL, &(struct timespec){0}, _NSIG / 8);
    }
    pthread_sigmask(SIG_SETMASK, &muffle->mask, NULL);
    errno = saved_errno;
}
