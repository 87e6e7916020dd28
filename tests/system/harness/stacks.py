"""stacks.py SECONDS PROGRAM...: runs the program, and prints its threads' stacks if it lasts that long."""
import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

MAX_SECONDS = 25  # for all processes together
MAX_PROCESSES, MAX_FRAMES, MAX_CHARACTERS = 8, 30, 10000
PR_SET_PTRACER = 0x59616d61


def _ask_gdb(pid, timeout):
    command = ["gdb", "--nx", "--batch", "-iex", "set debuginfod enabled off", "-iex", "set auto-load off",
               f"--pid={pid}", "-ex", f"thread apply all -ascending -c backtrace {MAX_FRAMES}"]
    try:
        output = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                                text=True, errors="replace", timeout=timeout).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"no stacks: {error}"
    frames = "\n".join(line for line in output.splitlines() if line.startswith(("Thread ", "#")))
    text = frames or f"no stacks: {output}"
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + "\n(cut short)"


def stacks_of(pids):
    """The command line and the stack of every thread of each process, as text."""
    deadline = time.monotonic() + MAX_SECONDS
    parts = []
    for done, pid in enumerate(pids):
        seconds_left = deadline - time.monotonic()
        if done == MAX_PROCESSES or seconds_left <= 0:
            parts.append(f"and {len(pids) - done} more processes")
            break
        with contextlib.suppress(OSError):
            name = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ").strip()
            parts.append(f"process {pid}: {name[:200]}\n{_ask_gdb(pid, seconds_left)}")
    return "\n\n".join(parts)


def _with_descendants(pid):
    found = [pid]
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [each for child in children.read_text().split() for each in _with_descendants(int(child))]
    return found


def _allow_gdb():
    """Under Yama, an ordinary user's gdb may attach only if the process has named it or one of its ancestors."""
    ctypes.CDLL(None).prctl(PR_SET_PTRACER, ctypes.c_ulong(os.getppid()), 0, 0, 0)


def main(seconds, command):
    program = subprocess.Popen(command, preexec_fn=_allow_gdb)
    try:
        program.wait(seconds)
    except subprocess.TimeoutExpired:
        print(f"still running after {seconds:g} s\n{stacks_of(_with_descendants(program.pid))}", flush=True)
    status = program.wait()
    if status >= 0:
        return status
    print(f"ended by a signal: {signal.strsignal(-status)}")
    return 128 - status


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
