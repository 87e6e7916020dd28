"""rdma-core's own Python tests, unedited, as Debian ships them in python3-pyverbs."""
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.host import NOBODY

SHIPPED = "usr/share/doc/rdma-core/tests"
VENDOR_TESTS = re.compile("mlx5|efa|cuda")
VERBS_PAGE = Path(__file__).parents[2] / "docs/verbs.md"
RXE_RESULTS = Path(__file__).with_name("rxe-python-suite.tsv")
DEBIAN_13 = Path.home() / ".cache/uroce/debian-13"


def unpack(root, folder):
    shutil.copytree(root / SHIPPED, folder, dirs_exist_ok=True)
    subprocess.run(["gunzip", "--force", *folder.glob("*.gz")], check=True)
    subprocess.run(["chmod", "-R", "a+rX", folder.parent], check=True)
    return folder


def suite_command(suite, device="uroce0"):
    modules = sorted(path.stem for path in suite.glob("test_*.py") if not VENDOR_TESTS.match(path.stem[len("test_"):]))
    return ["python3", suite / "run_tests.py", "--dev", device, "-v", *modules]


def check_results(report):
    """Nothing may fail, or be skipped for an unknown reason. Returns how many tests ran, and how many passed."""
    ran = int(re.search(r"^Ran (\d+) tests", report, re.MULTILINE)[1])
    skipped = re.findall(r"^(test\w+) \(\S+\)\n?.* \.\.\. skipped", report, re.MULTILINE)
    assert f"OK (skipped={len(skipped)})" in report

    patterns = [name.replace("*", r"\w*") for name in re.findall(r"`(test_[\w*]+)`", VERBS_PAGE.read_text())]
    unexplained = [name for name in skipped if not any(re.fullmatch(pattern, name) for pattern in patterns)]
    assert not unexplained, "docs/verbs.md must give the reason for each skip"
    return ran, ran - len(skipped)


@pytest.fixture(scope="module")
def suite(stage, tmp_path_factory):
    root = Path("/")
    if not (root / SHIPPED / "base.py.gz").exists():
        # Container images tell dpkg to leave documentation out.
        root = tmp_path_factory.mktemp("pyverbs")
        script = "apt-get -qq -o APT::Sandbox::User=root download python3-pyverbs && dpkg-deb -x ./*.deb ."
        subprocess.run(script, shell=True, cwd=root, check=True)
    return unpack(root, stage / "rdma-core/tests")


def test_rdma_core_suite(linked_host, suite):
    ran, passed = check_results(linked_host.run(suite_command(suite), timeout=300).stderr)
    assert ran == 170 and passed >= 135


def test_the_rxe_profile_passes_and_skips_what_rxe_does(host, suite):
    """The table is what the same tests gave on rxe in Linux 6.12, on a machine with no huge pages or GPU."""
    expected = dict(line.split() for line in RXE_RESULTS.read_text().splitlines())
    run = host.run(suite_command(suite, "rxe0"), options="--adapter rxe --log off", timeout=300, status=None)
    found = re.findall(r"^test\w+ \(tests\.(\S+)\)\n?.* \.\.\. (ok|skip|FAIL|ERROR)", run.stderr, re.MULTILINE)
    results = {name: result.replace("ok", "pass") for name, result in found}
    assert results == expected and run.status == 0


@pytest.fixture(scope="module")
def debian_13_suite(stage):
    if not DEBIAN_13.exists():
        pytest.skip("`make test-debian-13` installs Debian 13")
    return unpack(DEBIAN_13, stage / "rdma-core-56/tests")


def test_rdma_core_suite_of_debian_13(linked_host, debian_13_suite):
    """Release 56, with that system's own libraries, Python and `rdma`."""
    for folder in "/dev", "/proc", "/sys", "/tmp":
        linked_host.admin(["mount", "--rbind", folder, f"{DEBIAN_13}{folder}"])
    enter = ["chroot", f"--userspec={NOBODY}:{NOBODY}", DEBIAN_13, "uroce", "run", *linked_host.options]
    run = linked_host.run(enter + suite_command(debian_13_suite), device=False, user=0, timeout=300)
    ran, passed = check_results(run.stderr)
    assert ran == 181 and passed >= 146
