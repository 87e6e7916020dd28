"""Installed copies, used by an ordinary user with no build tree."""
import re
import shutil
import subprocess
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, text=True, capture_output=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_installed(host, prefix):
    host.env["PATH"] = f"{prefix}/bin:/usr/sbin:/usr/bin:/bin"
    assert f"{prefix}/lib/uroce/liburoce.so" in host.run("cat /proc/self/maps").stdout
    assert host.run("uroce demo", device=False).stdout.count("verified") == 3

    server = host.start("rping -s -a 127.0.0.1 -C 3 -V", options="--log info")
    server.wait_for("listening on RDMA port")
    assert host.run("rping -c -a 127.0.0.1 -C 3 -V -v").stdout.count("ping data") == 3
    server.finish()

    manual = (prefix / "share/man/man1/uroce.1").read_text().replace("\\-", "-")
    for command in re.findall(r"^  (\w+) ", host.run("uroce --help", device=False).stdout, re.MULTILINE):
        assert re.search(rf"^\.B\w? \"?{command}\b", manual, re.MULTILINE)
    for option in re.findall(r"^  (--\w+)", host.run("uroce run --help", device=False).stdout, re.MULTILINE):
        assert option in manual
    assert (prefix / "share/bash-completion/completions/uroce").is_file()


def test_from_the_deb(host, build):
    run("cpack", "--config", build / "CPackConfig.cmake", cwd=host.folder)
    (package,) = host.folder.glob("uroce_*.deb")
    assert "libibverbs1" in run("dpkg-deb", "--field", package, "Depends")
    run("dpkg-deb", "--extract", package, host.folder / "root")
    check_installed(host, host.folder / "root/usr")


@pytest.mark.skipif(not (SOURCE / ".git").exists(), reason="not a git checkout")
def test_from_a_clone(host):
    clone = host.folder / "clone"
    run("git", "clone", "--quiet", "--depth=1", f"file://{SOURCE}", clone)
    run("make", "-C", clone, "install", "PREFIX=/opt/uroce", f"DESTDIR={host.folder}/staged",
        "CMAKE_FLAGS=-DCMAKE_BUILD_TYPE=None")
    shutil.rmtree(clone)
    check_installed(host, (host.folder / "staged/opt/uroce").rename(host.folder / "moved"))


@pytest.mark.parametrize("words, expected", [
    (["d"], {"demo", "doctor"}),
    (["run", "--q"], {"--quirks"}),
    (["run", "--quirks", "off", "--quirks", "o"], {"on", "off"}),
    (["run", "--l"], {"--link", "--log"}),
    (["run", "--link", "=", "o"], {"opa"}),
    (["run", "--port", "5", "--netdev", "l"], {"lo"}),
    (["run", "--wire", "--port", "=", "5", "ibv_devinf"], {"ibv_devinfo"}),
    (["run", "ls", "--l"], set()),
    (["doctor", "--lis"], {"--listen"}),
])
def test_completion(host, words, expected):
    script = 'COMP_WORDS=(uroce "$@") COMP_CWORD=$#; _uroce; echo "${COMPREPLY[@]}"'
    script = (SOURCE / "packaging/uroce.bash").read_text() + script
    assert set(host.run(["bash", "-c", script, "bash", *words], device=False).stdout.split()) == expected
