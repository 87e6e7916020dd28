/* Memory windows. The transport binds them. */
#include "verbs/mr.h"
#include "verbs/pd.h"

struct window {
    struct ibv_mw ibv;
    struct object object;
    struct key *key;
};

static int destroy_mw(struct object *object)
{
    return mw_dealloc(&CONTAINER_OF(object, struct window, object)->ibv);
}

static const struct object_class mw_class = {"memory window", OBJECT_MW, LIMIT_MW, destroy_mw, NULL};

struct ibv_mw *mw_alloc(struct ibv_pd *pd, enum ibv_mw_type type)
{
    CONTROL_SCOPE();
    if (object_check(pd, OBJECT_PD, "ibv_alloc_mw"))
        return NULL;
    if (type != IBV_MW_TYPE_1 && type != IBV_MW_TYPE_2)
        return REFUSE_NULL(EINVAL, "ibv_alloc_mw", "the type must be 1 or 2");
    struct window *window = OBJECT_NEW(struct window, &mw_class, pd->context);
    if (!window)
        return NULL;
    window->key =
        mr_make_key(type == IBV_MW_TYPE_1 ? KEY_WINDOW_1 : KEY_WINDOW_2, &(struct grant){.pd = pd_of(pd)->id});
    if (!window->key) {
        OBJECT_DELETE(window);
        return NULL;
    }
    window->ibv = (struct ibv_mw){pd->context, pd, window->key->value, window->object.handle, type};
    pd_of(pd)->object.users++;
    return &window->ibv;
}

int mw_dealloc(struct ibv_mw *mw)
{
    CONTROL_SCOPE();
    struct window *window = CONTAINER_OF(mw, struct window, ibv);

    if (object_check(mw, OBJECT_MW, "ibv_dealloc_mw"))
        return errno;
    key_destroy(mr_keys(), window->key);
    pd_of(mw->pd)->object.users--;
    OBJECT_DELETE(window);
    return 0;
}
