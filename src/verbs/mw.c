/* Memory windows. The transport binds them. */
#include "verbs/mr.h"
#include "verbs/pd.h"
#include "verbs/profile.h"

struct mw {
    struct ibv_mw ibv;
    struct object object;
    struct key *key;
};

static int destroy_mw(struct object *object)
{
    return mw_dealloc(&CONTAINER_OF(object, struct mw, object)->ibv);
}

static const struct object_class mw_class = {"memory window", OBJECT_MW, LIMIT_MW, destroy_mw, NULL};

struct ibv_mw *mw_alloc(struct ibv_pd *pd, enum ibv_mw_type type)
{
    CONTROL_SCOPE();
    if (object_check(pd, OBJECT_PD, "ibv_alloc_mw") || profile_require("ibv_alloc_mw", PROFILE_MEMORY_WINDOWS))
        return NULL;
    if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
        return REFUSE_NULL(EINVAL, "ibv_alloc_mw", "the type must be 1 or 2");
    struct mw *mw = OBJECT_NEW(struct mw, &mw_class, pd->context);
    if (!mw)
        return NULL;
    mw->key = mr_make_key(type == IBV_MW_TYPE_1 ? KEY_WINDOW_1 : KEY_WINDOW_2, &(struct grant){.pd = pd_of(pd)->id});
    if (!mw->key) {
        OBJECT_DELETE(mw);
        return NULL;
    }
    mw->ibv = (struct ibv_mw){pd->context, pd, mw->key->value, mw->object.handle, type};
    pd_of(pd)->object.users++;
    return &mw->ibv;
}

int mw_dealloc(struct ibv_mw *ibv)
{
    CONTROL_SCOPE();
    struct mw *mw = CONTAINER_OF(ibv, struct mw, ibv);

    if (object_check(ibv, OBJECT_MW, "ibv_dealloc_mw"))
        return errno;
    key_destroy(mr_keys(), mw->key);
    pd_of(ibv->pd)->object.users--;
    OBJECT_DELETE(mw);
    return 0;
}
