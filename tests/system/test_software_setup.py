"""What a program is told when it cannot find the device that it wants."""
import signal

import pytest

LISTER = """
    #include <assert.h>
    #include <infiniband/verbs.h>
    int main(int argc, char **argv) {
        struct ibv_device **list = ibv_get_device_list(NULL);
        if (!list || !list[0]) return 3;
        if (argv[1][0] == 'o') return ibv_open_device(list[0]) ? 1 : 2;
        assert(argv[1][0] != 'a');
        return argv[1][0] == 'f';
    }"""


def build_lister(host, libraries="-libverbs"):
    (host.folder / "lister.c").write_text(LISTER)
    host.admin(f"cc -s lister.c -o lister {libraries}")


def messages(process):
    return [line for line in process.stderr.splitlines() if line.startswith("uroce:")]


@pytest.mark.parametrize("command, status, name", [
    ("ib_write_bw -d mlx5_0", 1, "mlx5_0"), ("ib_write_bw --ib-dev=uroce1", 1, "uroce1"),
    ("ibv_devinfo -drxe0", 255, "rxe0"), ("ibstat mlx5_1", 255, "mlx5_1"), ("ibstatus card:1", 255, "card"),
    ("env UCX_NET_DEVICES=mlx5_0:1,lo ucx_info -p -u t", 0, "mlx5_0"),
    ("env FI_VERBS_DEVICE_NAME=mlx5 fi_info -l", 0, "mlx5")])
def test_a_name_that_no_device_has(host, command, status, name):
    (message,) = messages(host.run(command, status=status))
    assert f"no device called {name}, only uroce0 (on lo); use such a name" in message


@pytest.mark.parametrize("ending, status", [("fail", 1), ("assert", -signal.SIGABRT)])
def test_a_name_that_is_written_into_the_program(veth, ending, status):
    build_lister(veth.server)
    (message,) = messages(veth.server.run(f"prlimit --core=0 ./lister {ending}", status=status, options="--netdev lo"))
    assert "failed without opening one" in message and "uroce0 (on net0), uroce1 (on lo)" in message


def test_no_false_alarm(host):
    build_lister(host)
    for command, status in [
        ("ibv_devices", 0), ("ibv_devinfo -d uroce0", 0), ("./lister succeed mlx5_0", 0), ("./lister open mlx5_0", 1),
        ("env UCX_NET_DEVICES=mlx5_0:1 ibv_devices", 0), ("rping -c -a 10.77.0.9", 255),
        (["sh", "-c", "test -d /sys/class/infiniband/mlx5_0 || true"], 0),
        (["sh", "-c", "echo /sys/class/infiniband/*; exit 1"], 1), ("fi_info -p psm2", 61),
        *((f"env UCX_NET_DEVICES={names} ucx_info -p -u t", 0) for names in ("all", "lo", "mlx5_0:1,uroce0:1")),
        ("env FI_VERBS_DEVICE_NAME=uroce fi_info -p verbs", 0),
    ]:
        assert "such a name" not in host.run(command, status=status).stderr, command


@pytest.mark.parametrize("netlink", ["-lnl-route-3 -lnl-3", "-l:libnl-route-3.a -l:libnl-3.a"])
def test_a_statically_linked_libibverbs(host, netlink):
    build_lister(host, f"-l:libibverbs.a {netlink}")
    (message,) = messages(host.run("./lister succeed", status=3))
    assert "./lister has libibverbs statically linked" in message and "link it dynamically" in message
