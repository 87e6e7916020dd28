"""The devices in sysfs: their PCI functions, the working directory, and the ways of listing files."""
import os
import re
from pathlib import Path

import pytest

CLASS = "/sys/class/infiniband"
ROOT = "/sys/devices/pci7572:00"
FUNCTION = f"{ROOT}/7572:00:01.0"
DEVICE = f"{FUNCTION}/infiniband/uroce0"


def shell(host, script, program="bash", **run):
    result = host.run([program, "-ec", script], **run)
    assert result.stderr == ""
    return result.stdout.splitlines()


def as_root(host, script):
    host.admin(["sh", "-ec", script])


@pytest.fixture
def two_devices(veth):
    veth.server.options += ["--netdev", "lo"]
    return veth.server


def test_each_device_has_a_pci_function(two_devices):
    for number, interface in enumerate(["net0", "lo"]):
        address = f"7572:00:0{number + 1}.0"
        links = [f"{CLASS}/uroce{number}/device", f"{CLASS}_verbs/uverbs{number}/device",
                 f"/sys/bus/pci/devices/{address}", f"/sys/class/net/{interface}/device",
                 f"/sys/devices/virtual/net/{interface}/device", f"{CLASS}/uroce{number}/device/net/{interface}/device"]
        for link in links:
            script = f"test -L {link} -a {link} -ef {ROOT}/{address}; realpath {link}; ls {link}/infiniband"
            assert shell(two_devices, script) == [f"{ROOT}/{address}", f"uroce{number}"]
        assert shell(two_devices, f"readlink {links[0]}; grep SLOT {links[0]}/uevent") == [
            f"../../../{address}", f"PCI_SLOT_NAME={address}"]


@pytest.mark.parametrize("link, pci_class", [("roce", "0200"), ("ib", "0207"), ("opa", "0208")])
def test_what_the_function_says(host, link, pci_class):
    options = f"--link {link}"
    assert shell(host, f"cd {CLASS}/uroce0/device; cat vendor device class numa_node", options=options) == [
        "0x7572", "0x7572", f"0x{pci_class}00", "-1"]
    if Path("/sys/bus/pci/devices").is_dir():
        for source in "", "-b":  # the files, or the configuration space
            assert shell(host, f"lspci -n -D {source} -d 7572:", options=options) == [
                f"7572:00:01.0 {pci_class}: 7572:7572"]


def test_local_cpus_are_those_online(host):
    as_root(host, "cd /sys/devices/system; mount -t tmpfs none cpu; cd cpu; "
                  "echo 0-69 >possible; echo 0-2,33,68 >online")
    assert shell(host, f"cat {FUNCTION}/local_cpulist {FUNCTION}/local_cpus") == ["0-2,33,68", "10,00000002,00000007"]


def test_the_address_avoids_the_machines_functions(host):
    as_root(host, "mount -t tmpfs none /sys/bus; cd /sys/bus; mkdir -p pci/devices/7572:00:01.0; "
                  "echo real >pci/devices/7572:00:01.0/vendor")
    assert shell(host, "cd /sys/bus/pci/devices; grep . */vendor") == [
        "7572:00:01.0/vendor:real", "7573:00:01.0/vendor:0x7572"]


def test_the_kernels_devices_are_hidden(host):
    """A tmpfs holds what a kernel with an adapter, whose interface is lo, and with rxe would show."""
    as_root(host, """mount -t tmpfs none /sys; cd /sys; card=devices/pci0000:00/0000:00:03.0
        mkdir -p class/net class/infiniband/mlx5_0 class/infiniband_verbs/uverbs7 class/infiniband_mad/umad0 \
            devices/virtual/infiniband/rxe0 $card/infiniband/mlx5_0 $card/infiniband_mad/umad0 $card/net/lo
        echo 0x15b3 >$card/vendor; ln -s ../../$card/net/lo class/net; ln -s ../.. $card/net/lo/device""")
    assert shell(host, "find /sys | grep -E 'mlx5|rxe|umad|uverbs7' || echo none") == ["none"]
    assert shell(host, "ls /sys/class") == ["infiniband", "infiniband_verbs", "net"]
    assert shell(host, "cd /sys/class/net/lo/device; cat vendor; echo * infiniband/*") == [
        "0x15b3", "infiniband infiniband_verbs net vendor infiniband/uroce0"]
    for path in "class/infiniband/mlx5_0", "class/infiniband_mad", "devices/virtual/infiniband/rxe0":
        shell(host, f"test ! -e /sys/{path}")


@pytest.mark.parametrize("folder, added", [("/sys/class", ["infiniband", "infiniband_verbs"]), ("/dev", ["infiniband"]),
                                           ("/sys/devices", ["pci7572:00"]), ("/sys/class/net/lo", ["device"])])
def test_real_folders_list_what_is_added(host, folder, added):
    real = [name for name in shell(host, f"ls -a {folder}", device=False) if not name.startswith("infiniband")]
    for command in [f"ls -a {folder}", f"cd {folder}; ls -a", f"cd /; ls -a {folder[1:]}", f"walk scandir - {folder}",
                    f"walk scandirat - {folder}", f"walk seekdir - {folder}",
                    f"echo .; echo ..; find {folder}/ -mindepth 1 -maxdepth 1 -printf '%f\\n'"]:
        assert sorted(shell(host, command)) == sorted(real + added), command


@pytest.mark.parametrize("program", ["bash", "dash"])
def test_changing_directory(host, program):
    def run(script):
        return shell(host, f"cd {CLASS}; {script}", program)

    assert run("ls; echo *; /bin/pwd; env -i LD_PRELOAD=$LD_PRELOAD sh -c 'cat */node_type'") == [
        "uroce0", "uroce0", CLASS, "1: CA"]
    assert run("cd uroce0/ports/1; pwd; /bin/pwd -P; cat ../../hca_type ../../hw_rev; cd -P ../../..; ls") == [
        f"{CLASS}/uroce0/ports/1", f"{DEVICE}/ports/1", "uroce", "0x0", "uroce0"]
    assert run("cat ../net/lo/type; cd -P ..; /bin/pwd; ls -d net") == ["772", "/sys/class", "net"]
    assert run("cd uroce0; find . -name state; walk glob - 'ports/*/lid'") == ["./ports/1/state", "ports/1/lid"]
    assert run("uniq uroce0/hca_type; uniq uroce0/none 2>&- || echo refused") == ["uroce", "refused"]  # by freopen
    assert run("for path in a ../a; do mkdir $path 2>&- || echo refused; done") == ["refused"] * 2
    assert run(f"cd {host.folder}; echo text >uroce0; cat uroce0; rm uroce0") == ["text"]


def test_changing_directory_from_python(host):
    host.run(["/usr/bin/python3", "-c", f"""if True:
        import os, pytest, subprocess
        home = os.getcwd()
        assert subprocess.check_output("ls", cwd="{CLASS}") == b"uroce0\\n" and os.getcwd() == home
        os.fchdir(os.open("{CLASS}/uroce0", os.O_RDONLY))
        assert os.getcwd() == "{DEVICE}" and os.path.samefile(".", "{DEVICE}") and os.system("test -d ports") == 0
        pytest.raises(NotADirectoryError, os.chdir, "fw_ver")
        pytest.raises(NotADirectoryError, os.fchdir, os.open("fw_ver", os.O_RDONLY))
        pytest.raises(FileNotFoundError, os.chdir, "missing")
        os.mkdir(home + "/gone")
        os.chdir(home + "/gone")
        os.rmdir("../gone")
        pytest.raises(FileNotFoundError, os.getcwd)
        assert not os.path.exists("ports")"""])


def test_changing_directory_leaves_no_file(host):
    as_root(host, "mount -t tmpfs none /dev/shm")
    assert shell(host, f"cd {CLASS}/uroce0/ports; ls -A /dev/shm; ls") == ["1"]
    as_root(host, "mount -o remount,ro /dev/shm")
    assert shell(host, f"cd {CLASS}; ls") == ["uroce0"]


WALKS = ["ftw -", *(f"nftw {flags}" for flags in "- p pd pc pdc pm ps pds pq".split()),
         *(f"fts {flags}" for flags in "p l po ph. pm poc ps pf pa pq".split())]


def test_walks_agree_with_libc_on_real_files(host):
    """Anywhere in /sys the walk is uroce's own."""
    as_root(host, """mount -t tmpfs none /sys/fs; cd /sys/fs
        mkdir -p top/a/b top/skipped/c top/empty top/mounted; cd top
        mount -t tmpfs none mounted; touch a/file a/b/file skipped/file mounted/file; mkfifo fifo; mkdir -m 0 closed
        ln -s a/file link; ln -s nowhere dangling; ln -s .. a/loop""")
    for path in "/sys/fs/top", "top/a", "top/none":
        script = "cd /sys/fs; " + "; ".join(f"echo {walk}; walk {walk} {path}" for walk in WALKS)
        assert shell(host, script) == shell(host, script, device=False)


def test_walks_find_the_devices(host):
    files = set(shell(host, f"find {FUNCTION}"))
    assert f"{DEVICE}/ports/1/state" in files
    for walk in "nftw p", "nftw pc", "fts p":
        assert {line.split()[0] for line in shell(host, f"walk {walk} {FUNCTION}")} - {"returns", "missing"} == files
        assert any(line.startswith(f"{CLASS}/uroce0 ") for line in shell(host, f"walk {walk} /sys/class"))
    for walk in "ftw -", "fts l":
        assert any("/1/gids/0 " in line for line in shell(host, f"walk {walk} {CLASS}/uroce0/ports"))
    assert shell(host, "walk glob - '/sys/class/net/*/dev*/infini*d/*'") == [
        "/sys/class/net/lo/device/infiniband/uroce0"]


def test_ordinary_files_cost_no_more_system_calls(host):
    """The difference is the same for a large tree as for a small one."""
    def added_calls(count):
        folder = host.folder / f"tree{count}"
        for number in range(count):
            os.makedirs(folder / f"{number}/devices")
            (folder / f"{number}/devices/file").touch()
        script = f"cd {folder.name}; find .; ls -R; cat */*/file; walk nftw p .; walk fts p .; walk glob - '*/*'"
        traces = [host.run(["strace", "-f", "-e", "trace=%file,%fstat", "sh", "-c", script], device=device).stderr
                  for device in (True, False)]
        with_uroce, without = (len(re.findall(r"^(\[pid +\d+\] )?\w+\(", trace, re.MULTILINE)) for trace in traces)
        return with_uroce - without

    assert added_calls(1) == added_calls(20)


def test_infiniband_diags(two_devices):
    status, listing = two_devices.run("ibstatus"), two_devices.run("ibstat")
    assert re.findall(r"device '(\w+)' port 1 status", status.stdout) == ["uroce0", "uroce1"]
    assert status.stdout.count("4: ACTIVE") == 2 and "unknown" not in status.stdout
    assert re.findall(r"^CA '(\w+)'\n\tCA type: uroce$", listing.stdout, re.MULTILINE) == ["uroce0", "uroce1"]
    assert listing.stdout.count("State: Active") == listing.stdout.count("Hardware version: 0x0") == 2
    assert status.stderr + listing.stderr == ""
