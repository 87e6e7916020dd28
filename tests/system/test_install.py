"""Installed copies, used by an ordinary user with no build tree."""
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.host import has_other_users
from harness.recipes import block

SOURCE = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, text=True, capture_output=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_installed(host, files, prefix):
    """`prefix` is where the host sees the `files`."""
    host.env["PATH"] = f"{prefix}/bin:/usr/sbin:/usr/bin:/bin"
    assert f"{prefix}/lib/uroce/liburoce.so" in host.run("cat /proc/self/maps").stdout
    assert host.run("uroce demo", device=False).stdout.count("verified") == 3

    server = host.start("rping -s -a 127.0.0.1 -C 3 -V", options="--log info")
    server.wait_for("listening on RDMA port")
    assert host.run("rping -c -a 127.0.0.1 -C 3 -V -v").stdout.count("ping data") == 3
    server.finish()
    assert "uroce0" in host.run("uroce lab uroce on host2 ibv_devices", device=False).stdout

    manual = (files / "share/man/man1/uroce.1").read_text().replace("\\-", "-")
    for command in re.findall(r"^  (\w+) ", host.run("uroce --help", device=False).stdout, re.MULTILINE):
        assert re.search(rf"^\.B\w? \"?{command}\b", manual, re.MULTILINE)
        for option in re.findall(r"^  (--[\w-]+)", host.run(f"uroce {command} --help", device=False).stdout, re.M):
            assert option in manual
    assert (files / "share/bash-completion/completions/uroce").is_file()


@pytest.mark.skipif(not has_other_users(), reason="dpkg needs root")
def test_from_the_deb(host, build):
    """dpkg writes to overlays that only the test's host sees."""
    run("cpack", "--config", build / "CPackConfig.cmake", cwd=host.folder)
    (package,) = host.folder.glob("uroce_*.deb")
    assert "libibverbs1" in run("dpkg-deb", "--field", package, "Depends")
    host.admin(["sh", "-ec", """mkdir layers; mount -t tmpfs none layers; cd layers
        for top in usr etc var; do
            mkdir $top $top.work
            mount -t overlay -o lowerdir=/$top,upperdir=$top,workdir=$top.work overlay /$top
        done"""])
    host.admin(["dpkg", "--no-triggers", "--path-include=*", "--install", package])
    check_installed(host, Path(f"/proc/{host.pid}/root/usr"), Path("/usr"))
    version = host.run("uroce --version", device=False).stdout.split()[1]
    assert host.admin("dpkg-query --show uroce").split() == ["uroce", version]
    assert f"\n## {version}\n" in host.admin("cat /usr/share/doc/uroce/CHANGELOG.md")
    host.admin("dpkg --no-triggers --purge uroce")
    assert host.admin("find layers/usr -path *uroce* ! -type c") == ""


@pytest.mark.skipif(not (SOURCE / ".git").exists(), reason="not a git checkout")
def test_from_a_clone(host):
    clone = host.folder / "clone"
    run("git", "clone", "--quiet", "--depth=1", f"file://{SOURCE}", clone)
    lines = [line for line in block("uroce", "README.md").splitlines() if not line.startswith("make test")]
    lines += ["make deb", f"make install PREFIX=/opt/uroce DESTDIR={host.folder}/staged"]
    job = host.run(["sh", "-ec", "\n".join(["cd clone", *lines])], device=False, user=0, timeout=600,
                   env={"CMAKE_FLAGS": "-DCMAKE_BUILD_TYPE=None"})
    assert job.stdout.count("verified") == 3 and (host.folder / ".local/bin/uroce").exists()
    assert list(clone.glob("build/uroce_*.deb"))
    shutil.rmtree(clone)
    moved = (host.folder / "staged/opt/uroce").rename(host.folder / "moved")
    check_installed(host, moved, moved)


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
    (["run", "--adapter", "e"], {"e810"}),
    (["run", "--check-report", "file", "--name", "mlx5_", "ibv_devinf"], {"ibv_devinfo"}),
    (["lab", "--hosts", "4", "--ra"], {"--rails"}),
    (["lab", "--hosts", "4", "--", "ibv_devinf"], {"ibv_devinfo"}),
    (["on", "host2", "ibv_devinf"], {"ibv_devinfo"}),
    (["fault", "par"], {"partition"}),
    (["fault", "host2", "port", ""], {"down", "up"}),
])
def test_completion(host, words, expected):
    script = 'COMP_WORDS=(uroce "$@") COMP_CWORD=$#; _uroce; echo "${COMPREPLY[@]}"'
    script = (SOURCE / "packaging/uroce.bash").read_text() + script
    assert set(host.run(["bash", "-c", script, "bash", *words], device=False).stdout.split()) == expected
