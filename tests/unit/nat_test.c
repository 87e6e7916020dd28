/* Which bad ICRCs are taken for NAT. Each test has a sender of its own, because causes are remembered. */
#include "link/link.h"
#include "script.h"

static struct links links;
static uint8_t frame[MAX_FRAME_SIZE];
static struct frame_layout layout;
static struct datagram datagram;

/* Leaves a sound frame as its receiver sees it, who does not know the IP ID. */
static void build(uint8_t sender, bool ipv6, uint32_t length, uint16_t ip_id)
{
    struct packet packet = {.opcode = OPCODE_SEND_ONLY, .dest_qp = PEER_QP, .psn = length, .length = length};
    struct path path = host_path(LINK_ROCE, ipv6, sender, 1);

    layout = frame_measure(&path, &packet);
    frame_build(frame, &layout, &path, &packet);
    memset(frame + layout.payload, (int)length, length);
    icrc_seal(&path, &(struct udp_fields){ROCE_PORT, ROCE_PORT, ip_id}, frame, &layout);
    datagram = (struct datagram){path, {ROCE_PORT, ROCE_PORT, 0}, frame, layout.size};
}

static bool is_taken_for_nat(void)
{
    struct known_cause found;

    assert_false(icrc_check(&datagram.path, &datagram.udp, frame, &layout));
    nat_examine(&links, &datagram, &layout, PEER_QP);
    return known_cause_find(&links, &datagram.path.source, 0, 0, &found);
}

static void three_translated_packets_of_any_size_show_nat(void **state)
{
    for (int ipv6 = 0; ipv6 <= 1; ipv6++) {
        for (uint16_t i = 1; i <= 3; i++) {
            build(2, ipv6, 333U * i, 1000 * i);
            datagram.path.source.raw[15] = 3;
            assert_int_equal(is_taken_for_nat(), i == 3);
        }
    }
    struct known_cause found;
    assert_true(known_cause_find(&links, &datagram.path.destination, PEER_QP, 0, &found));
    assert_false(known_cause_find(&links, &datagram.path.destination, PEER_QP + 256, 0, &found));
}

static void one_byte_that_is_damaged_again_and_again_is_not_nat(void **state)
{
    build(4, true, 100, 0);
    for (uint32_t place = layout.payload; place < layout.size; place++) {
        frame[place] ^= 0xa5;
        for (int i = 0; i < 5; i++)
            assert_false(is_taken_for_nat());
        frame[place] ^= 0xa5;
    }
}

static void random_damage_is_not_nat(void **state)
{
    uint64_t random = 1;

    build(5, true, 100, 0);
    for (int i = 0; i < 200000; i++) {
        uint64_t noise = random_next(&random);
        memcpy(frame + layout.payload, &noise, sizeof noise);
        assert_false(is_taken_for_nat());
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(three_translated_packets_of_any_size_show_nat),
                                       cmocka_unit_test(one_byte_that_is_damaged_again_and_again_is_not_nat),
                                       cmocka_unit_test(random_damage_is_not_nat)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
