"""Explanations, --log trace and --check: each mistake gets the right words, and correct programs get none."""
import re
import signal
import subprocess

import pytest

from harness import Pair, wait_until

QP = r"QP 0x[0-9a-f]+"
HEX = r"0x[0-9a-f]+"
STRICT_STATUS = 70


def sent(operation, size, status):
    return rf"{QP}: {operation} of {size} bytes \(wr_id 7\) to {QP} at 127\.0\.0\.1 failed with IBV_WC_{status}_ERR: "


def refused(operation, size, status, reason):
    """Both sides give the same reason."""
    return [rf"{QP}: refused an? {operation}.* from {QP} at 127\.0\.0\.1: {reason}",
            sent(operation, size, status) + "at the peer, " + reason]


WRITE, READ = "RDMA WRITE", "RDMA READ"
UNANSWERED_SEND, UNANSWERED_WRITE = sent("SEND", 64, "RETRY_EXC"), sent(WRITE, 64, "RETRY_EXC")

# Every line that the mistake must print, in any order.
FAILURES = {
    "write-past-end": refused(WRITE, 64, "REM_ACCESS", f"the write at {HEX} ends 16 bytes past its region"),
    "offset-as-address": refused(READ, 64, "REM_ACCESS", "the read at 0x80 lies outside .* looks like an offset"),
    "deregistered-key": refused(READ, 64, "REM_ACCESS", f"rkey {HEX} was deregistered"),
    "rebound-window": refused(WRITE, 64, "REM_ACCESS", f"rkey {HEX} is a stale key of a memory window.* rkey {HEX}"),
    "key-not-incremented": refused(WRITE, 64, "REM_ACCESS", f"rkey {HEX} is a stale key of a memory window"),
    "key-incremented-twice": refused(WRITE, 64, "REM_ACCESS", f"rkey {HEX} is the next key of a memory window"),
    "unbound-window": refused(WRITE, 64, "REM_ACCESS", ".* memory window that was never bound"),
    "invalidated-window": refused(WRITE, 64, "REM_ACCESS", ".* stale key of a memory window that was invalidated"),
    "deallocated-window": refused(WRITE, 64, "REM_ACCESS", ".* stale key of a memory window that was deallocated"),
    "lkey-as-rkey": [f"refused .* rkey {HEX} is not the key of any region.* has rkey {HEX}",
                     sent(WRITE, 64, "REM_ACCESS") + ".* this process's own regions"],
    "rkey-as-lkey": [sent(WRITE, 64, "LOC_PROT") + ".* It is the request's rkey"],
    "swapped-rkey": refused(WRITE, 64, "REM_ACCESS", ".* network order"),
    "unregistered-buffer": [sent(WRITE, 64, "LOC_PROT") + f"the buffer at {HEX} lies outside its region"],
    "region-rights": refused(WRITE, 64, "REM_ACCESS", rf"rkey {HEX} lacks IBV_ACCESS_REMOTE_WRITE\."),
    "qp-rights": refused(WRITE, 64, "REM_INV_REQ", rf"the qp_access_flags of {QP} lack IBV_ACCESS_REMOTE_WRITE\."),
    "other-domain": refused(WRITE, 64, "REM_ACCESS", ".* another protection domain"),
    "unmapped-target": refused(WRITE, 64, "REM_ACCESS", ".* unmapped or protected"),
    "no-read-resources": refused(READ, 64, "REM_INV_REQ", f".* max_dest_rd_atomic of {QP}, which is 0"),
    "misaligned-atomic": refused("fetch-and-add", 8, "REM_INV_REQ", ".* not aligned to 8 bytes"),
    "small-receive": refused("SEND", 64, "REM_INV_REQ", r"the receive \(wr_id 3\) holds 32 bytes, .* needs 64"),
    "wrong-mtu": refused(WRITE, 4096, "REM_INV_REQ", f"a packet carries 1024 bytes, but the path MTU of {QP} is 512"),
    "no-receive": [sent("SEND", 64, "RNR_RETRY_EXC") + "the peer had no receive posted through 6 retries",
                   "cannot take a SEND of 64 bytes .* no receive was ever posted"],
    "large-datagram": [sent("SEND", 5000, "LOC_LEN") + ".* MTU is 4096"],
    "cq-overrun": [f"{QP} failed: its completion queue overran"],
}
TIMEOUTS = {
    "peer-in-init": [UNANSWERED_SEND + "the peer's QP is still in INIT", f"dropped a SEND .* {QP} is still in INIT"],
    "no-such-qp": [UNANSWERED_SEND + "the peer's QP does not exist: it was destroyed, or dest_qp_num is wrong"],
    "both-misconnected": [UNANSWERED_SEND + "the peer's QP does not exist"] * 2,
    "crossed-qps": [UNANSWERED_WRITE + f"the peer's QP is connected to {QP}, not to this one"],
    "wrong-address": [UNANSWERED_WRITE + r".* connected to 127\.0\.0\.2", r"dropped .* connected to 127\.0\.0\.2"],
    "wrong-psn": [UNANSWERED_WRITE + "the peer expects PSN 1000, but was sent 2000",
                  f"dropped .* its PSN is 2000, but {QP} expects 1000"],
    "peer-exited": [UNANSWERED_WRITE + ".* its process has exited"],
    "peer-exits-in-init": [f"dropped a SEND .* {QP} is still in INIT", "is stuck: the peer's QP is still in INIT",
                           UNANSWERED_SEND + "the peer's QP is still in INIT"],
    "keep-alive": [],
}
HANGS = {
    "no-receive-for-ever": [r"\(wr_id 7\) .* is stuck: the peer has had no receive posted", "cannot take a SEND"],
    "wrong-qkey": [f"dropped a SEND of 64 bytes from {QP} .* its Q_Key is 0x1234, but {QP} has 0x11223344"],
    "no-room-for-grh": ["dropped a SEND of 64 bytes .* holds 64 bytes, but the message needs 104.* GRH"],
    "unacknowledged-event": ["is stuck, with 1 of its events not acknowledged"],
    "destroy-unacknowledged-id": [r"rdma_destroy_id is stuck: .*\(2 taken, the last RDMA_CM_EVENT_ROUTE_RESOLVED"],
    "migrate-unacknowledged-id": [r"rdma_migrate_id is stuck: .*\(1 taken, .* rdma_ack_cm_event"],
    "leave-unacknowledged-group": ["rdma_leave_multicast is stuck: .*MULTICAST_JOIN"],
}
REFUSALS = {
    "oversized-qp": [r"ibv_create_qp: cap\.max_send_wr is 100000, but the device's max_qp_wr is \d+"],
    "oversized-inline": [r"ibv_create_qp: cap\.max_inline_data is 4096"],
    "full-send-queue": [rf"ibv_post_send: the send queue of {QP} is full \(max_send_wr is 4\)"],
    "unmapped-region": [f"ibv_reg_mr: the 4096 bytes at {HEX} are not all mapped"],
    "no-grh": ["ibv_create_ah: RoCE needs is_global"],
    "missing-attribute": [f"ibv_modify_qp: going from INIT to RTR, {QP} also needs IBV_QP_MIN_RNR_TIMER"],
    "repeated-refusal": ["ibv_create_ah"] * 5 + ["ibv_create_qp"],
    "probes": [],
}
FINDINGS = {
    "changed-buffer": r"the buffer of RDMA WRITE of 64 bytes \(wr_id 7\) was changed before its completion",
    "deregistered-send": r"is deregistered while RDMA WRITE of 64 bytes \(wr_id 7\) .* still uses it",
    "deregistered-receive": r"is deregistered while a receive \(wr_id 3\) .* still uses it",
    "overlapping-receives": "wr_id 2 overlaps the posted one with wr_id 1 in 24 bytes",
    "shared-buffer": "wr_id 1 overlaps the posted one with wr_id 0 in 64 bytes",
    "all-unsignalled": "all 4 slots of the send queue hold unsignalled requests",
    "leak": "3 protection domains were left at ibv_close_device",
}


def messages(process):
    return re.findall(r"uroce: .*", process.stderr)


def assert_says(process, patterns):
    left = messages(process)
    for pattern in patterns:
        found = next((line for line in left if re.search(pattern, line)), None)
        assert found, f"nothing matches {pattern}"
        left.remove(found)
    assert left == []


def serve_rping(host, options):
    """At the default log level a listener says nothing, but the broker has a socket named after it."""
    server = host.start("rping -s -a 127.0.0.1 -C 100 -V", options=options)
    wait_until(lambda: "/listener." in host.admin("cat /proc/net/unix"), "the server to listen")
    return server


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_is_explained_once_on_each_side(linked_host, name):
    assert_says(linked_host.run(f"mistakes {name}"), FAILURES[name])


def test_many_regions_are_not_searched_for_every_failure(host):
    log = host.run("mistakes unset-keys-among-many", options="--log debug").stderr
    assert log.count("probably never set") == 100 and 5 <= log.count("the region that holds") < 50


def test_a_peer_that_does_not_answer_is_asked_why(linked_host):
    """These spend their time waiting, so they run together; each has a port, lest one take another's slot."""
    running = {name: linked_host.start(f"mistakes {name}", options=f"--port {5000 + index}")
               for index, name in enumerate(TIMEOUTS)}
    for name, process in running.items():
        process.finish()
        assert_says(process, TIMEOUTS[name])


@pytest.mark.parametrize("ending, status", [("exit", 3), ("exit-at-once", 3), ("abort", -signal.SIGABRT),
                                            ("kill", -signal.SIGKILL)])
def test_a_failure_is_explained_before_the_program_has_gone(host, ending, status):
    process = host.run(f"mistakes error-then-{ending}", status=status)
    assert_says(process, [sent("SEND", 64, "LOC_PROT") + "lkey 0x0 is not the key of any region"])


def test_no_verb_waits_for_a_peer_that_stopped_after_its_nak(linked_host):
    process = linked_host.run("stopped_peer nak")
    assert_says(process, ["refused an RDMA WRITE", "REM_ACCESS_ERR: at the peer, the write .* past its region"])
    assert process.stderr.endswith("polled the error\n")


def test_no_verb_waits_for_a_stopped_peer_when_retries_run_out(host):
    process = host.run("stopped_peer silence", options="--fault drop=100%")
    assert_says(process, ["injecting faults", "RETRY_EXC_ERR: the peer's process does not respond"])
    assert process.stderr.endswith("polled the error\n")


def test_a_hang_is_explained(linked_host):
    running = {name: linked_host.start(f"mistakes {name}") for name in HANGS}
    for name, process in running.items():
        for pattern in HANGS[name]:
            process.wait_for(pattern)
    for name, process in running.items():
        assert_says(process, HANGS[name])


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refused_verb_names_the_attribute(host, name):
    assert_says(host.run(f"mistakes {name}"), REFUSALS[name])


def test_a_missing_feature_is_explained_if_the_program_fails(host):
    assert_says(host.run("mistakes fatal-probe", status=3), ["ibv_create_qp: qp_type 8 is not"])


@pytest.mark.parametrize("name", ["late-target", "flushed", "reuse-after-reply"])
def test_races_and_flushes_are_quiet(linked_host, name):
    assert_says(linked_host.run(f"mistakes {name}", options="--check=strict"), [])


def test_long_waits_around_the_connection_manager_are_quiet(host):
    names = ["wait-after-destroy", "slow-listener", "slow-datagram-listener"]
    for process in [host.start(f"mistakes {name}") for name in names]:
        assert_says(process.finish(), [])


@pytest.mark.parametrize("name", ["write-past-end", "no-receive", "oversized-inline", "no-grh", "leak"])
def test_log_off_silences_everything(host, name):
    assert host.run(f"mistakes {name}", options="--log off --check").stderr == ""


def test_different_link_formats_are_explained_on_both_sides(linked_host):
    server = linked_host.serve("ibv_rc_pingpong -g 0", 18515, options="--link ib")
    client = linked_host.run("ibv_rc_pingpong -g 0 127.0.0.1", status=1)
    assert "the peer uses --link ib, and this process --link roce" in client.stderr
    server.wait_for("the peer uses --link roce, and this process --link ib")


def test_different_link_formats_are_explained_by_the_connection_manager(host):
    server = serve_rping(host, "--link opa")
    client = host.start("rping -c -a 127.0.0.1 -C 100")
    server.wait_for("the peer uses --link roce, and this process --link opa")
    client.wait_for("this process uses --link roce. Give both ends the same --link")


def test_a_peer_on_another_host_is_explained_from_what_is_known(veth):
    veth.server.drop(100)
    _, client = veth.start("ibv_rc_pingpong -g {gid}")
    client.finish(1)
    assert_says(client, [r"SEND of 4096 bytes .* at 10\.77\.0\.1 .* no answer came in .* UDP port 4791"])


def test_trace_follows_a_message(linked_host, link):
    trace = linked_host.run("mistakes late-target", options="--log trace").stderr
    for event in ("state: INIT > RTR", r"post: SEND of 64 bytes \(wr_id 7\)",
                  rf"output {'udp' if link == 'wire' else 'shm'}: .* RC_SEND_ONLY qp={HEX} psn=\d+",
                  r"input: .* RC_SEND_ONLY", r"send_rnr_err: expected_psn=\d+", r"rcvd_rnr_err: unacknowledged=\d+",
                  r"input: .* RC_ACKNOWLEDGE", r"ack: unacknowledged=\d+ .* outstanding=0",
                  "send completion: wr_id=7 status=IBV_WC_SUCCESS", "receive completion: .* byte_len=64"):
        assert re.search(rf"^uroce: \d+\.\d{{6}} \[\d+\] {QP} {event}", trace, re.MULTILINE), event


def calling_functions(process):
    """The functions in the reported call sites, through addr2line where the build gives only offsets."""
    names = set(re.findall(r"(\w+) \(\w+\.c:\d+\)", process.stderr))
    for module, offset in re.findall(rf"(/[^\s(]+)\+({HEX})", process.stderr):
        names.update(subprocess.check_output(["addr2line", "-fie", module, offset], text=True).split())
    return names


@pytest.mark.parametrize("name", FINDINGS)
def test_check_finds_the_bug_and_its_call_site(linked_host, name):
    process = linked_host.run(f"mistakes {name}", options="--check=strict", status=STRICT_STATUS)
    assert len(re.findall(f"^uroce: check: .*{FINDINGS[name]}", process.stderr, re.MULTILINE)) == 1
    assert name.replace("-", "_") in calling_functions(process)
    assert process.stdout == "done\n"


def test_only_strict_changes_the_status(host):
    assert "overlaps" in host.run("mistakes overlapping-receives", options="--check").stderr
    assert host.run("mistakes overlapping-receives").stderr == ""


def test_strict_keeps_buffered_output(host):
    process = host.run("mistakes leave-everything", options="--check=strict", status=STRICT_STATUS)
    assert process.stdout == "still in the buffer"
    assert re.findall(r"check: 1 (.*) was left at exit", process.stderr) == [
        "protection domain", "completion queue", "memory region"]


@pytest.mark.parametrize("name, status", [("leave-at-once", STRICT_STATUS), ("fail-after-finding", 3)])
def test_strict_and_the_programs_own_status(host, name, status):
    assert "overlaps" in host.run(f"mistakes {name}", options="--check=strict", status=status).stderr


def test_a_child_does_not_answer_for_its_parent(host):
    process = host.run("mistakes forked-child", options="--check=strict", status=STRICT_STATUS)
    assert process.stdout == "done\n" and "left at" not in process.stderr


def test_a_finding_is_no_cancellation_point(host):
    assert "overlaps" in host.run("conformance posting_is_no_cancellation_point", options="--check").stderr


def test_a_refilled_slot_is_not_taken_for_a_changed_buffer(host):
    process = host.run("conformance slots_may_be_refilled_before_their_poll_returns", options="--check")
    assert "was changed" not in process.stderr


# Both links and both modes, in two runs.
QUIET_RUNS = pytest.mark.parametrize("options", ["--wire", "--check=strict"])


@QUIET_RUNS
@pytest.mark.parametrize("command", ["ib_send_bw", "ib_write_bw -b", "ib_atomic_lat"])
def test_perftest_is_quiet(host, command, options):
    for process in Pair(host, host).run(f"{command} -n 100 -F", options=options):
        assert_says(process, [])


@pytest.mark.parametrize("options", ["", "--check=strict"])
def test_rping_is_quiet(linked_host, options):
    server = serve_rping(linked_host, options)
    client = linked_host.run("rping -c -a 127.0.0.1 -C 100 -V", options=options)
    server.finish()
    assert messages(server) + messages(client) == []


@QUIET_RUNS
@pytest.mark.parametrize("test", ["tag_bw", "ucp_put_bw"])
def test_ucx_is_quiet(host, test, options):
    for process in Pair(host, host).run("ucx_perftest", f"ucx_perftest -t {test} -s 65536 -n 200 -w 10", port=13337,
                                        options=options, env={"UCX_TLS": "rc_verbs,ud_verbs"}):
        assert_says(process, [])
