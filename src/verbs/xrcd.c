/* XRC domains, and the files that name them. */
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "os/descriptor.h"
#include "os/sys.h"
#include "verbs/pd.h"

static struct list xrcds;

static int destroy_xrc_domain(struct object *object)
{
    return xrcd_close(&CONTAINER_OF(object, struct xrcd, object)->ibv);
}

static void inherit_xrc_domain(struct object *object)
{
    CONTAINER_OF(object, struct xrcd, object)->fd = -1;
}

static const struct object_class xrcd_class = {"XRC domain", OBJECT_XRCD, LIMIT_OTHER, destroy_xrc_domain,
                                               inherit_xrc_domain};

/* A domain exists while someone holds a lock on a byte far past its file's end, so it dies with its last process. */
static int bind_to_file(struct xrcd *domain, int fd, int flags)
{
    struct flock mark = {.l_type = F_WRLCK, .l_start = INT64_MAX - 1, .l_len = 1};
    struct stat status;
    char path[32];

    if (fstat(fd, &status))
        return EBADF;
    snprintf(path, sizeof path, "/proc/thread-self/fd/%d", fd);
    domain->fd = descriptor_adopt((int)syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (domain->fd < 0 || syscall(SYS_fcntl, domain->fd, F_OFD_GETLK, &mark))
        return errno;
    bool exists = mark.l_type != F_UNLCK;
    if (exists ? flags & O_EXCL : !(flags & O_CREAT))
        return exists ? EEXIST : ENOENT;

    domain->file_system = status.st_dev;
    domain->inode = status.st_ino;
    LIST_EACH (struct xrcd, other, &xrcds, node)
        if (other->file_system == status.st_dev && other->inode == status.st_ino)
            domain->id = other->id;
    mark = (struct flock){.l_type = F_RDLCK, .l_start = INT64_MAX - 1, .l_len = 1};
    if (syscall(SYS_fcntl, domain->fd, F_OFD_SETLK, &mark))
        return errno;
    list_append(&xrcds, &domain->node);
    return 0;
}

struct ibv_xrcd *xrcd_open(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
    CONTROL_SCOPE();
    if (attr->comp_mask != (IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS) ||
        (attr->fd == -1 && !(attr->oflags & O_CREAT)))
        return REFUSE_NULL(EINVAL, "ibv_open_xrcd", "it needs fd and oflags, and O_CREAT if fd is -1");
    struct xrcd *domain = OBJECT_NEW(struct xrcd, &xrcd_class, context);
    if (!domain)
        return NULL;
    domain->ibv.context = context;
    domain->id = domain->object.handle;
    domain->fd = -1;
    int error = attr->fd == -1 ? 0 : bind_to_file(domain, attr->fd, attr->oflags);
    if (!error)
        return &domain->ibv;
    xrcd_close(&domain->ibv);
    errno = error;
    return NULL;
}

int xrcd_close(struct ibv_xrcd *xrcd)
{
    CONTROL_SCOPE();
    struct xrcd *domain = xrcd_of(xrcd);

    if (object_check(xrcd, OBJECT_XRCD, "ibv_close_xrcd"))
        return errno;
    if (object_check_unused(&domain->object, "ibv_close_xrcd"))
        return EBUSY;
    list_remove(&xrcds, &domain->node);
    descriptor_close(domain->fd);
    OBJECT_DELETE(domain);
    return 0;
}
