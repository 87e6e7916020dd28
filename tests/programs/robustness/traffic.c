#include "traffic.h"

#include <sched.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum ibv_wc_status flood(struct end *end, enum ibv_wr_opcode opcode)
{
    for (int i = 0; i < DEPTH - 1; i++)
        CHECK_OK(end_post(end, opcode, 0, end->mr->length));
    for (;;) {
        CHECK_OK(end_post(end, opcode, 0, end->mr->length));
        enum ibv_wc_status status = next_completion(end->cq).status;
        if (status == IBV_WC_SUCCESS)
            continue;
        for (int i = 0; i < DEPTH - 1; i++)
            EXPECT_COMPLETION(end->cq, 0, IBV_WC_WR_FLUSH_ERR);
        return status;
    }
}

static void *chat(void *argument)
{
    struct chatter *chatter = argument;
    for (; !chatter->stop; chatter->rounds++)
        use_target(&chatter->a);
    return NULL;
}

static void await_round(const struct chatter *chatter)
{
    for (unsigned seen = chatter->rounds; chatter->rounds == seen;)
        usleep(100);
}

void chatter_start(struct chatter *chatter)
{
    *chatter = (struct chatter){0};
    ends_new(IBV_QPT_RC, &chatter->a, &chatter->b);
    CHECK_OK(pthread_create(&chatter->thread, NULL, chat, chatter));
    await_round(chatter);
}

void chatter_stop(struct chatter *chatter)
{
    await_round(chatter);
    chatter->stop = true;
    CHECK_OK(pthread_join(chatter->thread, NULL));
}

void await_change(const void *byte, uint8_t from)
{
    for (double deadline = now() + TIMEOUT_SECONDS; *(const volatile uint8_t *)byte == from; usleep(50))
        CHECK(now() < deadline);
}

int status_of(void (*part)(void))
{
    pid_t child;
    int status;

    close(peer_fork(&child));
    if (!child) {
        CHECK_OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0}));
        adapter = adapter_open(0);
        part();
        _exit(0);
    }
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    return status;
}

void kill_child(pid_t child)
{
    int status;
    CHECK_OK(kill(child, SIGKILL));
    CHECK_EQUAL(waitpid(child, &status, 0), child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

void stop_child(pid_t child)
{
    int status;
    CHECK_OK(kill(child, SIGSTOP));
    CHECK_EQUAL(waitpid(child, &status, WUNTRACED), child);
    CHECK(WIFSTOPPED(status));
}

void end_free(struct end *end)
{
    CHECK_OK(ibv_destroy_qp(end->qp));
    CHECK_OK(ibv_destroy_cq(end->cq));
    region_free(end->mr);
}

void check_new_connection(void)
{
    pid_t child;
    int peer = start_child(&child, sleep_as_target);
    struct end end = end_across(peer);
    use_target(&end);
    peer_barrier(peer);
    peer_join(child);
    close(peer);
    end_free(&end);
}
