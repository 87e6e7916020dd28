"""The counters that a process prints at --log info when it closes the device or exits."""
import collections
import re

SUMMARY = re.compile(r"uroce: (\S+) counters of process (\d+):(.*)")


def counters_by_process(process):
    """For the process and each descendant that used a device, its last totals. A missing counter reads as 0."""
    last = {(pid, device): text for device, pid, text in SUMMARY.findall(process.stderr)}
    totals = collections.defaultdict(collections.Counter)
    for (pid, _), text in last.items():
        totals[int(pid)].update({name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", text)})
    return dict(totals)


def counters(*processes):
    """The sum over these processes and their descendants."""
    return sum((one for process in processes for one in counters_by_process(process).values()), collections.Counter())


def check_moved(size, *processes):
    """At least this many bytes left the processes through uroce, and as many arrived. Atomics count as none."""
    totals = counters(*processes)
    assert totals["sent_pkts"] and totals["rcvd_pkts"], totals
    assert min(totals["sent_bytes"], totals["rcvd_bytes"]) >= size, totals
