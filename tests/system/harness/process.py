"""Child processes whose output is kept, and waiting for conditions."""
import re
import shlex
import signal
import subprocess
import tempfile
import time

TIMEOUT = 60  # seconds; generous, because only a hang should ever reach it


class TimedOut(AssertionError):
    """conftest.py adds the stacks of the hosts' processes to the report of a test that fails with this."""


def wait_until(condition, what, timeout=TIMEOUT):
    """Returns the first true value of condition(), or fails the test."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() >= deadline:
            raise TimedOut(f"timed out after {timeout} s waiting for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def words(command):
    """A command as a list of strings. A string is split as the shell would split it."""
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


class Process:
    """A running or finished program. `stdout` and `stderr` are all that it has written so far."""

    def __init__(self, argv, name, folder, stdin=subprocess.DEVNULL, **popen):
        self.name = name
        self._stdout = tempfile.NamedTemporaryFile("ab", dir=folder)
        self._stderr = tempfile.NamedTemporaryFile("ab", dir=folder)
        self.popen = subprocess.Popen(argv, stdin=stdin, stdout=self._stdout, stderr=self._stderr, **popen)
        self.pid = self.popen.pid

    @staticmethod
    def _read(file):
        with open(file.name, errors="replace") as reader:
            return reader.read()

    @property
    def stdout(self):
        return self._read(self._stdout)

    @property
    def stderr(self):
        return self._read(self._stderr)

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def status(self):
        """The exit status, minus the signal that ended it, or None while it runs."""
        return self.popen.poll()

    def wait_until(self, condition, what, timeout=TIMEOUT):
        """Waits for a condition that this process brings about, and fails at once if it ends first."""
        def check():
            ended = self.status is not None
            value = condition()
            assert value or not ended, f"ended while waiting for {what}: {self}"
            return value
        return wait_until(check, f"{what} from {self.name}", timeout)

    def wait_for(self, pattern, timeout=TIMEOUT):
        """Waits until the output matches a regular expression. Stock programs need `stdbuf -oL` for this."""
        return self.wait_until(lambda: re.search(pattern, self.output, re.MULTILINE), repr(pattern), timeout)

    def finish(self, status=0, timeout=TIMEOUT):
        """Waits for the end and checks the exit status, unless `status` is None."""
        wait_until(lambda: self.status is not None, f"the end of {self.name}", timeout)
        assert status in (None, self.status), f"expected status {status}: {self}"
        return self

    def kill(self, number=signal.SIGKILL):
        self.popen.send_signal(number)

    def close(self):
        self.kill()
        self.popen.wait()
        self._stdout.close()
        self._stderr.close()

    def __str__(self):
        return f"{self.name} (status {self.status})\n{self.stdout[-3000:]}{self.stderr[-3000:]}"
