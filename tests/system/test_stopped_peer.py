"""A peer that is stopped is waited for, whatever the faults do to the packets on their way."""


def test_behind_a_delay(linked_host):
    linked_host.run("robustness a_stopped_peer_does_not_break_the_connection", options="--fault delay=2ms")
