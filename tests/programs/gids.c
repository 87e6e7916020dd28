/* gids: prints the first device's GID table as "INDEX=ADDRESS ..." whenever it changes, and sends from each GID. */
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "support/verbs.h"

static void print_entry(struct adapter adapter, const struct ibv_gid_entry *entry)
{
    char text[INET6_ADDRSTRLEN];

    adapter.gid_index = (int)entry->gid_index;
    CHECK_OK(ibv_query_gid(adapter.context, 1, adapter.gid_index, &adapter.gid));
    CHECK(memcmp(&adapter.gid, &entry->gid, sizeof adapter.gid) == 0);

    struct ibv_qp *qp = looped_qp_new(&adapter);
    struct ibv_sge nothing = {0};
    struct ibv_send_wr write = make_request(IBV_WR_RDMA_WRITE, 1, &nothing, 0, 0);
    write.num_sge = 0;
    CHECK_OK(post_request(qp, write));
    EXPECT_COMPLETION(qp->send_cq, 1, IBV_WC_SUCCESS);
    printf("%d=%s ", adapter.gid_index, inet_ntop(AF_INET6, &entry->gid, text, sizeof text));
}

int main(void)
{
    struct adapter adapter = adapter_open(0);
    struct ibv_gid_entry entries[32];

    setlinebuf(stdout);
    do {
        ssize_t count = ibv_query_gid_table(adapter.context, entries, LENGTH_OF(entries), 0);
        CHECK(count >= 0);
        for (ssize_t i = 0; i < count; i++)
            print_entry(adapter, &entries[i]);
        putchar('\n');
    } while (next_event(adapter.context).event_type == IBV_EVENT_GID_CHANGE);
    return 1;
}
