"""The cases about a receiver that dies, with the receiver's ACKs dropped, so that only its record of them can help."""
import pytest

NO_ACKS = {"options": "--log off --fault drop:opcode=ack", "env": {"ROUND_TRIPS": "0"}}


@pytest.mark.parametrize("case", ["a_send_succeeds_though_its_receiver_dies_at_once",
                                  "a_write_succeeds_though_its_target_dies_at_once",
                                  "a_delivered_send_is_not_flushed_by_the_disconnection_of_its_dead_receiver",
                                  "a_dead_receiver_acknowledges_nothing_for_its_earlier_connection"])
def test_with_no_ack_sent(linked_host, case):
    linked_host.run(["robustness", case], **NO_ACKS)


@pytest.mark.parametrize("link_format", ["roce", "ib", "opa"])
def test_the_broker_sends_a_tid_ack(host, link_format):
    host.run("robustness a_large_write_succeeds_though_its_target_dies_at_once",
             options=f"--wire --link {link_format} --fault drop:opcode=TID_ACK")


def test_a_nak_does_not_stand_for_the_ack_of_the_packet_that_it_names(host):
    host.run("robustness a_late_send_succeeds_though_its_receiver_dies_at_once",
             options="--wire --fault reorder:opcode=RC_SEND_ONLY_IMMEDIATE:nth=1")
