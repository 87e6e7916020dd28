"""--adapter's rules for registration, its limits on the data path, and its habits: only the faulty twin fails."""
import re

import pytest

WRONG_RESULT = 3
ADAPTERS = ["connectx", "e810", "thor", "rxe", "portable"]
CARDS = ["connectx", "e810", "thor", "portable"]

# The adapters on which it fails, and what is said then. None stands for the default device.
HAZARDS = {
    "empty_region": (ADAPTERS, "Linux refuses this .* length is 0.*EINVAL"),
    "iova_offset": (ADAPTERS, "different offsets.*EINVAL"),
    "guard_page": (ADAPTERS, "not readable.*EFAULT"),
    "read_only_page": (ADAPTERS, "read-only.*EFAULT"),
    "read_only_for_windows": (ADAPTERS, "read-only.*EFAULT"),
    "locked_memory": (ADAPTERS, "ulimit -l is 1792 KiB.*ENOMEM"),
    "no_locked_memory": (ADAPTERS, "ulimit -l is 0 KiB.*EPERM"),
    "locked_queues": (CARDS, "pins its queues too.*ENOMEM"),
    "on_demand": (["e810", "thor", "rxe", "portable"], "(the E810|the Thor|rxe) has no on-demand paging"),
    "huge_pages": (["rxe", "portable"], "IBV_ACCESS_HUGETLB"),
    "window": (["thor"], "the Thor has no memory windows"),
    "extended_cq": (["thor"], "the Thor has no extended CQs"),
    "atomic": (["e810"], "the E810 has no .*EINVAL"),
    "opcode_of_error": (["connectx", "rxe", "portable"], "taken for a send"),
    "length_of_send": (["portable"], "byte_len"),
    "absent_immediate": (["portable"], "imm_data"),
    "spare_cq_room": (["e810", "portable"], "overrun"),
    "awaits_old_event": ([None, "e810", "thor", "rxe", "portable"], "no event"),
    "takes_event_for_completion": (["connectx"], "without a completion"),
    "unpolled_message": (["connectx", "portable"], "not there"),
    "unpolled_read": (["connectx", "portable"], "not there"),
    "message_of_destroyed_qp": (["connectx", "portable"], "not there"),
}
WATCHERS = ["watches_last_byte", "watches_first_byte", "watches_end_of_large_write", "watches_end_of_read",
            "watches_end_of_send"]


def run(host, name, twin, adapter, status=0, **start):
    return host.run(f"hazards {name} {twin}", options=f"--adapter {adapter}" if adapter else "", status=status, **start)


def expect_failure(host, name, adapter, pattern):
    run(host, name, "fixed", adapter)
    assert re.search(pattern, run(host, name, "faulty", adapter, WRONG_RESULT).stderr, re.DOTALL)


@pytest.mark.parametrize("name", HAZARDS)
def test_only_the_faulty_twin_fails(host, name):
    failing, pattern = HAZARDS[name]
    for adapter in [None, *ADAPTERS]:
        if adapter in failing:
            expect_failure(host, name, adapter, pattern)
        else:
            run(host, name, "faulty", adapter)


@pytest.mark.parametrize("name, adapter, pattern", [
    ("large_cq", "rxe", "cqe is 40000, but rxe's max_cqe is 32767"),
    ("large_cq", "portable", "rxe's max_cqe is 32767"),
    ("large_region", "thor", "the Thor's max_mr_size is 549755813888"),
    ("large_message", "connectx", "the ConnectX's max_msg_sz is 1073741824.*local length error"),
    ("invalidates_elsewhere", "connectx", "the ConnectX lets only that QP invalidate it"),
    ("invalidates_elsewhere", "portable", "lets only that QP invalidate it")])
def test_a_refusal_names_the_adapter(host, name, adapter, pattern):
    run(host, name, "faulty", None)
    expect_failure(host, name, adapter, pattern)


@pytest.mark.parametrize("name", WATCHERS)
def test_portable_places_bytes_out_of_order(linked_host, name):
    expect_failure(linked_host, name, "portable", "only a part")


@pytest.mark.parametrize("name", ["watches_last_byte", "watches_end_of_large_write", "watches_end_of_read"])
def test_a_card_places_the_last_byte_last(host, name):
    run(host, name, "faulty", "connectx")


def test_scatter_to_cqe_can_be_turned_off(host):
    run(host, "unpolled_message", "faulty", "connectx", env={"MLX5_SCATTER_TO_CQE": "0"})


@pytest.mark.parametrize("adapter, expected", [
    (None, "cqe=127 same_keys=1 early_posts=22,22 opcode=2 byte_len=40 vendor_err=0"),
    ("connectx", "cqe=127 same_keys=1 early_posts=0,0 opcode=4d byte_len=4d vendor_err=1"),
    ("e810", "cqe=100 same_keys=1 early_posts=0,0 opcode=2 byte_len=40 vendor_err=0"),
    ("thor", "cqe=201 same_keys=1 early_posts=0,0 opcode=2 byte_len=0 vendor_err=0"),
    ("rxe", "cqe=127 same_keys=1 early_posts=22,22 opcode=0 byte_len=0 vendor_err=0"),
    ("portable", "cqe=100 same_keys=1 early_posts=22,22 opcode=5a5a5ada byte_len=5a5a5a5a vendor_err=1")])
def test_sizes_keys_and_failed_completions(host, adapter, expected):
    assert run(host, "describe", "fixed", adapter).stdout == f"{expected}\n"


def test_the_real_rxe_agrees(rxe):
    errors = {"empty_region": "EINVAL", "iova_offset": "EINVAL", "guard_page": "EFAULT", "read_only_page": "EFAULT",
              "read_only_for_windows": "EFAULT", "locked_memory": "ENOMEM", "no_locked_memory": "EPERM",
              "huge_pages": "EOPNOTSUPP", "opcode_of_error": "a receive is taken for a send"}
    script = f"for name in {' '.join(errors)}; do hazards $name faulty; done"
    process = rxe.run(["setpriv", "--bounding-set", "-ipc_lock", "--inh-caps", "-ipc_lock", "sh", "-c", script],
                      env={"GID_INDEX": "1"}, status=WRONG_RESULT)
    assert process.stderr.splitlines() == [f"wrong result: {error}" for error in errors.values()]
