"""Programs that lock or limit their memory, pin their threads or run in real time."""
import os
import re

import pytest

CORES = sorted(os.sched_getaffinity(0))
needs_two_cores = pytest.mark.skipif(len(CORES) < 2, reason="there is only one core")


def growth_in_mib(process, field):
    before, after = map(int, re.findall(rf"^{field}:\s+(\d+) kB", process.stdout, re.MULTILINE))
    return (after - before) / 1024


def run_as_root(host, command, needs, **start):
    if host.run(["surroundings", needs], device=False, user=0, status=None).status:
        pytest.skip(f"this machine does not allow the step {needs}")
    return host.run(command, user=0, **start)


@pytest.fixture
def glibc_heap(stage):
    if any(b"__asan_init" in path.read_bytes() or b"__tsan_init" in path.read_bytes()
           for path in stage.rglob("surroundings")):
        pytest.skip("a sanitizer reserves terabytes, and brings its own heap")


def test_locked_memory_grows_by_little(linked_host, glibc_heap):
    process = run_as_root(linked_host, "surroundings mlockall memory open spin memory", "mlockall")
    assert growth_in_mib(process, "VmLck") < 8


def test_locking_memory_later_makes_little_resident(host, glibc_heap):
    process = run_as_root(host, "surroundings memory open spin mlockall memory", "mlockall")
    assert growth_in_mib(process, "VmRSS") < 16


@pytest.mark.parametrize("mib", [32, 512])
def test_limited_address_space_is_left_to_the_program(linked_host, glibc_heap, mib):
    process = linked_host.run(f"prlimit --as={mib << 20} surroundings memory open spin memory")
    assert growth_in_mib(process, "VmSize") < 8


def test_regions_that_fill_the_address_space_are_refused(host, glibc_heap):
    host.run(f"prlimit --as={32 << 20} surroundings open fill")


@pytest.mark.parametrize("prefix", ["", f"prlimit --as={64 << 30}", f"env MALLOC_ARENA_MAX=8 prlimit --as={512 << 20}"])
def test_threads_keep_their_own_heaps_where_there_is_room_or_the_user_says_so(host, glibc_heap, prefix):
    assert host.run(f"{prefix} surroundings open heap").stdout == "own heap\n"


def background_thread(process):
    """Its policy, and how many cores it may use. A sanitizer's thread would come first."""
    return tuple(map(int, re.findall(r"^policy (\d+) cores (\d+)$", process.stdout, re.MULTILINE)[-1]))


@needs_two_cores
@pytest.mark.parametrize("command", ["surroundings pin", f"taskset -c {CORES[0]} surroundings"])
def test_background_thread_sheds_a_mask_of_one_core(host, command):
    assert background_thread(host.run(f"{command} open threads"))[1] >= len(CORES)


@needs_two_cores
@pytest.mark.parametrize("steps", ["open", "pin open"])
def test_background_thread_stays_within_a_mask_of_several_cores(host, steps):
    assert background_thread(host.run(f"taskset -c {CORES[0]},{CORES[1]} surroundings {steps} threads"))[1] == 2


@needs_two_cores
@pytest.mark.parametrize("command", ["surroundings pin fifo open", "surroundings open pin fifo",
                                     f"taskset -c {CORES[0]} chrt --rr 1 surroundings open"])
def test_real_time_thread_that_watches_memory_is_served(linked_host, command):
    process = run_as_root(linked_host, f"{command} spin threads", "fifo")
    assert background_thread(process)[0] == os.SCHED_OTHER


def test_real_time_thread_that_polls_leaves_time_to_the_background_thread(host):
    process = run_as_root(host, "surroundings open fifo sleeps poll sleeps", "fifo")
    before, after = map(int, re.findall(r"\d+", process.stdout))
    assert after - before >= 10


def test_sandbox_that_refuses_scheduling_calls(host):
    host.run(f"taskset -c {CORES[0]} refuse sched_setaffinity,sched_setscheduler surroundings open spin")
