"""What --check finds: each faulty program gets one finding that names its calls, and its corrected twin gets none."""
import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from harness import Pair

STRICT_STATUS = 70
PEER_PORT = 18515
CHECK = "--check=strict --check-skip leak --check-report findings"

STALE = {
    "unmapped": "munmap", "unmapped_in_part": "munmap", "unmapped_by_syscall": "munmap",
    "mapped_over": "mmap(MAP_FIXED)", "moved": "mremap", "shrunk": "mremap",
    "discarded": "madvise(MADV_DONTNEED)", "detached": "shmdt", "not_on_demand": "munmap", "used_at_all": "munmap",
    "freed": "free", "freed_and_purged": "free", "reallocated": "realloc", "heap_shrunk": "free",
    "thread_heap_shrunk": "free", "heap_trimmed": "malloc_trim", "received_into": "munmap",
    "received_through_srq": "munmap", "removed": "madvise(MADV_REMOVE)",
    "attached_over": "shmat(SHM_REMAP)", "break_lowered": "sbrk", "mapped_over_after_fork": "mmap(MAP_FIXED)",
    "among_busy_threads": "mmap(MAP_FIXED)", "break_set": "brk",
}
STALE_FOR_PEER = {"written_by_peer": "RDMA WRITE", "read_by_peer": "RDMA READ", "added_to_by_peer": "atomic",
                  "written_through_window": "RDMA WRITE"}
FENCES = {
    "write_overtakes": "RDMA WRITE .* may overtake the earlier RDMA READ", "write_overlaps": "may overtake",
    "write_before_poll": "may overtake", "write_before_reply": "may overtake", "atomic_overtakes": "may overtake",
    "send_overtakes": "SEND .* may overtake", "send_overlaps": "SEND .* may overtake",
    "invalidation_overtakes": "may invalidate the key", "forwarded": "sends from the buffer of the earlier RDMA READ",
    "forwarded_inline": "a fence does not delay the copy", "write_through_other_key": "RDMA WRITE .* may overtake",
    "atomic_through_other_key": "may overtake",
}
REGISTRATIONS = {
    "empty_region": ("bad-registration", "EINVAL: length is 0"),
    "iova_offset": ("bad-registration", "EINVAL: iova 0x0 and addr"),
    "guard_page": ("bad-registration", "EFAULT: the page at .* is not readable"),
    "read_only_page": ("bad-registration", "EFAULT: the page at .* is read-only"),
    "read_only_for_windows": ("bad-registration", "EFAULT: the page at .* is read-only"),
    "locked_memory": ("memlock", "ENOMEM: .* ulimit -l is 1792 KiB"),
    "no_locked_memory": ("memlock", "EPERM: .* ulimit -l is 0 KiB"),
}
SLEEPS = ["sleep_in_verb", "sleep_in_poll", "sleep_in_select", "sleep_in_epoll", "sleep_in_other_thread",
          "sleep_on_channel"]


def findings(host):
    return [json.loads(line) for line in (host.folder / "findings").read_text().splitlines()]


def expect_finding(finding, kind, pattern, labels):
    assert finding["kind"] == kind and re.search(pattern, finding["message"])
    assert [site["label"] for site in finding["sites"]] == labels
    assert all(any(frame["module"].endswith("/hazards") for frame in site["frames"]) for site in finding["sites"])


def twins(host, name, **start):
    """Runs both, and returns the one finding."""
    assert host.run(f"hazards {name} fixed", options=CHECK, **start).stderr == ""
    process = host.run(f"hazards {name} faulty", options=CHECK, status=STRICT_STATUS, **start)
    (finding,) = findings(host)
    assert f"uroce: check: {finding['message']} [{finding['kind']}]\n" in process.stderr
    return finding


def source_lines(site):
    """What the calls of a site say. addr2line also serves a build without libbacktrace."""
    frames = [frame for frame in site["frames"] if frame["module"].endswith("/hazards")]
    places = subprocess.check_output(["addr2line", "-ie", frames[0]["module"], *(frame["offset"] for frame in frames)],
                                     text=True)
    return [Path(file).read_text().splitlines()[int(line) - 1].strip()
            for file, line in re.findall(r"^(/.*/hazards/.*):(\d+)", places, re.MULTILINE)]


@pytest.mark.parametrize("name", STALE)
def test_a_stale_region_is_used(host, name):
    pattern = f"after {re.escape(STALE[name])} replaced"
    expect_finding(twins(host, name), "stale-mr", pattern, ["replaced", "registered", "posted"])


@pytest.mark.parametrize("name", STALE_FOR_PEER)
def test_a_peer_uses_a_stale_region(linked_host, name):
    pattern = f"the peer's {STALE_FOR_PEER[name]} .* after munmap"
    expect_finding(twins(linked_host, name), "stale-mr", pattern, ["replaced", "registered"])


def test_each_site_is_the_call_itself(host):
    """The stale use is the second from one function, whose first the queue has cached."""
    replaced, registered, posted = map(source_lines, twins(host, "unmapped")["sites"])
    assert "munmap(" in replaced[0] and "ibv_reg_mr(" in registered[0]
    assert "write_from(looked_up(mr), 0);" in posted


def allocator(name):
    paths = list(Path("/usr/lib").glob(f"*/lib{name}.so.?"))
    if not paths:
        pytest.skip(f"lib{name} is not installed")
    return str(paths[0])


@pytest.mark.parametrize("order", ["{allocator}:{uroce}", "{uroce}:{allocator}"], ids=["preloaded", "linked"])
@pytest.mark.parametrize("name", ["jemalloc", "tcmalloc_minimal"])
def test_other_allocators(host, stage, name, order):
    preload = order.format(allocator=allocator(name), uroce=stage / "lib/uroce/liburoce.so")
    command = f"env LD_PRELOAD={preload} MALLOC_CONF=dirty_decay_ms:0 TCMALLOC_AGGRESSIVE_DECOMMIT=t hazards"
    for options in ("", CHECK):
        assert host.run(f"{command} among_busy_threads fixed", options=options).stderr == ""
        assert host.run(f"{command} freed_and_purged fixed", options=options).stderr == ""
    host.run(f"{command} freed_and_purged faulty", options=CHECK, status=STRICT_STATUS)
    (finding,) = findings(host)
    assert ("after free" if order.startswith("{uroce}") else "after madvise") in finding["message"]


@pytest.mark.parametrize("name", FENCES)
def test_a_missing_fence(linked_host, name):
    expect_finding(twins(linked_host, name), "missing-fence", FENCES[name], ["posted", "the earlier one"])


@pytest.mark.parametrize("name", REGISTRATIONS)
def test_a_registration_that_linux_refuses(host, name):
    expect_finding(twins(host, name), *REGISTRATIONS[name], ["registered"])


def run_both(pair, name, twin, server_options):
    server = pair.server.serve(f"hazards {name} {twin}", PEER_PORT, options=server_options)
    client = pair.client.run(f"hazards {name} {twin} {pair.address}", options=CHECK, status=None)
    return server.finish(None).status, client.status


@pytest.mark.parametrize("name", ["deep_requester", "deep_batches", "large_reads"])
def test_the_requester_counts_reads_on_one_host(local, name):
    assert run_both(local, name, "fixed", CHECK) == (0, 0)
    assert run_both(local, name, "faulty", "") == (0, STRICT_STATUS)
    (finding,) = findings(local.client)
    expect_finding(finding, "read-depth", "8 READs .* max_dest_rd_atomic .* is 2", ["posted", "max_rd_atomic set"])


@pytest.mark.parametrize("name", ["deep_requester", "deep_batches", "large_reads"])
def test_the_responder_counts_reads_between_hosts(veth, name):
    assert run_both(veth, name, "fixed", CHECK) == (0, 0)
    assert run_both(veth, name, "faulty", CHECK) == (STRICT_STATUS, 0)
    (finding,) = findings(veth.server)
    expect_finding(finding, "read-depth", "has 3 READs .* max_dest_rd_atomic is 2", ["max_dest_rd_atomic set"])


def test_a_path_mtu_beyond_the_port(host):
    host.admin("ip link set lo mtu 1500")
    expect_finding(twins(host, "large_mtu"), "path-mtu", "path_mtu is 4096 .* active_mtu is 1024", ["set"])


def test_sleeping_on_unpolled_completions(host):
    def start(twin):
        processes = [host.start(f"hazards {name} {twin}", options=CHECK, stdin=subprocess.PIPE) for name in SLEEPS]
        for process in processes:
            process.wait_for("armed")
        return processes

    # The twins sleep for longer than the slowest finding takes.
    fixed = start("fixed")
    started = time.monotonic()
    faulty = start("faulty")
    for process in faulty:
        process.wait_for("armed at")
    assert time.monotonic() > started + 0.9
    for process in fixed + faulty:
        process.popen.stdin.close()
    assert [process.finish().stderr for process in fixed] == [""] * len(SLEEPS)
    assert {finding["pid"] for finding in findings(host)} == {process.finish(STRICT_STATUS).pid for process in faulty}
    names = {process.pid: name for process, name in zip(faulty, SLEEPS)}
    for finding in findings(host):
        in_verb = names[finding["pid"]] in ("sleep_in_verb", "sleep_in_other_thread")
        expect_finding(finding, "unpolled-cq", "holds 1 completion", ["armed", "asleep"] if in_verb else ["armed"])


@pytest.mark.parametrize("command", ["ib_read_bw", "ib_read_lat -e", "ib_send_lat -e", "ib_atomic_bw", "ib_write_lat"])
def test_nothing_is_found_in_perftest(host, command):
    Pair(host, host).run(f"{command} -n 200 -F", options="--check-report findings")
    assert findings(host) == []
