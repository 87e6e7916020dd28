"""The cases of robustness/reuse.c where packets come by way of the broker."""
import pytest


@pytest.mark.parametrize("case", ["a_reused_qp_gets_no_request_of_its_last_connection",
                                  "a_new_qp_gets_nothing_from_a_sender_that_was_ready_first"])
def test_without_socket_steering(host, case):
    host.run(f"refuse steering uroce run --wire --log off robustness {case}", device=False)
