"""An empty /tmp and /dev/shm for the test runner and all that it starts."""
import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from .host import LIBC

CLONE_NEWNS = 0x20000
FOLDERS = Path("/tmp"), Path("/dev/shm")


def _mount(*arguments, **run):
    subprocess.run(["mount", *arguments], check=True, **run)


def _replace(folder, needed):
    names = {path.relative_to(folder).parts[0] for path in needed if folder in path.parents}
    old = os.open(folder, os.O_PATH)
    _mount("-t", "tmpfs", "none", folder)
    for name in names:
        source = f"/proc/self/fd/{old}/{name}"
        if os.path.isdir(source):
            (folder / name).mkdir()
            _mount("--no-canonicalize", "--rbind", source, folder / name, pass_fds=[old])
    os.close(old)


@contextlib.contextmanager
def private_temporary_folders(needed):
    """Only the folders that lead to the `needed` paths stay. Does nothing without the right to mount."""
    if LIBC.unshare(CLONE_NEWNS):
        yield
        return
    _mount("--make-rprivate", "/")
    needed = [*needed, *(path.resolve() for path in needed)]
    os.environ.pop("TMPDIR", None)
    tempfile.tempdir = None
    for folder in FOLDERS:
        _replace(folder.resolve(), needed)
    try:
        yield
    finally:
        # pytest may still have a report to write there.
        subprocess.run(["umount", "--lazy", *FOLDERS], check=True)
