/* XRC domains, and the files that name them. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "os/descriptor.h"
#include "os/sys.h"
#include "verbs/pd.h"
#include "verbs/profile.h"

static struct list xrcds;

static int destroy_xrcd(struct object *object)
{
    return xrcd_close(&CONTAINER_OF(object, struct xrcd, object)->ibv);
}

static void inherit_xrcd(struct object *object)
{
    CONTAINER_OF(object, struct xrcd, object)->fd = -1;
}

static const struct object_class xrcd_class = {"XRC domain", OBJECT_XRCD, LIMIT_OTHER, destroy_xrcd, inherit_xrcd};

/* A domain exists while someone holds a lock on a byte far past its file's end, so it dies with its last process. */
static int bind_to_file(struct xrcd *xrcd, int fd, int flags)
{
    struct flock mark = {.l_type = F_WRLCK, .l_start = INT64_MAX - 1, .l_len = 1};
    struct stat status;
    char path[32];

    if (fstat(fd, &status))
        return EBADF;
    snprintf(path, sizeof path, "/proc/thread-self/fd/%d", fd);
    xrcd->fd = descriptor_adopt((int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (xrcd->fd < 0 || syscall(SYS_fcntl, xrcd->fd, F_OFD_GETLK, &mark))
        return errno;
    bool exists = mark.l_type != F_UNLCK;
    if (exists ? flags & O_EXCL : !(flags & O_CREAT))
        return exists ? EEXIST : ENOENT;

    xrcd->file_system = status.st_dev;
    xrcd->inode = status.st_ino;
    LIST_EACH (struct xrcd, other, &xrcds, node)
        if (other->file_system == status.st_dev && other->inode == status.st_ino)
            xrcd->id = other->id;
    mark = (struct flock){.l_type = F_RDLCK, .l_start = INT64_MAX - 1, .l_len = 1};
    if (syscall(SYS_fcntl, xrcd->fd, F_OFD_SETLK, &mark))
        return errno;
    list_append(&xrcds, &xrcd->node);
    return 0;
}

struct ibv_xrcd *xrcd_open(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    CONTROL_SCOPE();
    if (profile_require("ibv_open_xrcd", PROFILE_XRC))
        return NULL;
    if (attr->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS) ||
        (attr->fd == -1 && !(attr->oflags & O_CREAT)))
        return REFUSE_NULL(EINVAL, "ibv_open_xrcd", "it needs fd and oflags, and O_CREAT if fd is -1");
    struct xrcd *xrcd = OBJECT_NEW(struct xrcd, &xrcd_class, context);
    if (!xrcd)
        return NULL;
    xrcd->ibv.context = context;
    xrcd->id = xrcd->object.handle;
    xrcd->fd = -1;
    int error = attr->fd == -1 ? 0 : bind_to_file(xrcd, attr->fd, attr->oflags);
    if (!error)
        return &xrcd->ibv;
    xrcd_close(&xrcd->ibv);
    errno = error;
    return NULL;
}

int xrcd_close(struct ibv_xrcd *ibv)
{
    CONTROL_SCOPE();
    struct xrcd *xrcd = xrcd_of(ibv);

    if (object_check(ibv, OBJECT_XRCD, "ibv_close_xrcd"))
        return errno;
    if (object_check_unused(&xrcd->object, "ibv_close_xrcd"))
        return EBUSY;
    list_remove(&xrcds, &xrcd->node);
    descriptor_close(xrcd->fd);
    OBJECT_DELETE(xrcd);
    return 0;
}
