"""What the library exports, and how it behaves as a guest in other programs."""
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from harness import Pair

PROGRAMS = Path(__file__).parents[1] / "programs"


def output(*command):
    return subprocess.run(command, check=True, text=True, capture_output=True).stdout


def system_library(name):
    return output("cc", f"-print-file-name={name}").strip()


def exports(library):
    """Defined symbols as nm prints them: NAME, NAME@@DEFAULT_VERSION or NAME@OLD_VERSION."""
    rows = map(str.split, output("nm", "--dynamic", "--defined-only", library).splitlines())
    return {name for _, kind, name in rows if kind != "A"}


def python(host, script, **run):
    return host.run(["/usr/bin/python3", "-c", script], **run)


@pytest.fixture
def library(stage):
    return stage / "lib/uroce/liburoce.so"


def test_every_public_verb_is_exported_under_its_version(library):
    public = {name for name in exports(system_library("libibverbs.so")) if re.search(r"@@IBVERBS_\d", name)}
    assert len(public) >= 75 and public - exports(library) == set()


def test_nothing_else_is_exported_or_needed(library):
    known = {name.partition("@")[0] for other in ("libc.so.6", "libibverbs.so", "libasan.so", "libtsan.so")
             for name in exports(system_library(other))}
    assert {name for name in exports(library) if "@@IBVERBS_" not in name} - known == set()
    dynamic = output("readelf", "--dynamic", library)
    assert "NODELETE" in dynamic
    assert all(re.match(r"libc\.so|ld-linux", name) for name in re.findall(r"NEEDED.*\[(.*)\]", dynamic))


def test_pure_functions_agree_with_libibverbs(host):
    script = """if True:
        import ctypes
        verbs = ctypes.CDLL("libibverbs.so.1")
        for name, end in ("wc_status", 30), ("event_type", 20), ("node_type", 10), ("port_state", 10):
            function = verbs[f"ibv_{name}_str"]
            function.restype = ctypes.c_char_p
            print([function(value) for value in range(-1, end)])
        for rate in range(-1, 23):
            multiple, megabits = verbs.ibv_rate_to_mult(rate), verbs.ibv_rate_to_mbps(rate)
            print(multiple, megabits, verbs.mult_to_ibv_rate(multiple), verbs.mbps_to_ibv_rate(megabits))
        for name in "qp_attr_from", "ah_attr_from", "path_rec_from", "path_rec_to":
            copy = ctypes.create_string_buffer(256)
            verbs[f"ibv_copy_{name}_kern"](copy, bytes(range(256)))
            print(copy.raw.hex())"""
    assert python(host, script).stdout == python(host, script, device=False).stdout


def test_dlopen_and_dlvsym_find_the_device(host):
    """As NCCL loads the library."""
    script = """if True:
        import errno, sys
        from ctypes import *
        dlvsym = CDLL(None).dlvsym
        dlvsym.restype, dlvsym.argtypes = c_void_p, [c_void_p, c_char_p, c_char_p]
        for name in sys.argv[1:]:
            handle = CDLL(name)._handle
            def verb(name, version, *types):
                return CFUNCTYPE(*types, use_errno=True)(dlvsym(handle, name, b"IBVERBS_" + version))
            device = verb(b"ibv_get_device_list", b"1.1", POINTER(c_void_p), c_void_p)(None)[0]
            context = verb(b"ibv_open_device", b"1.1", c_void_p, c_void_p)(device)
            pd = verb(b"ibv_alloc_pd", b"1.1", c_void_p, c_void_p)(context)
            assert pd and not verb(b"ibv_reg_dmabuf_mr", b"1.12", c_void_p, c_void_p)(pd)
            assert get_errno() == errno.EOPNOTSUPP
            print(verb(b"ibv_get_device_name", b"1.1", c_char_p, c_void_p)(device).decode())"""
    names = ["libibverbs.so", "libibverbs.so.1", system_library("libibverbs.so.1")]
    assert host.run(["/usr/bin/python3", "-c", script, *names]).stdout.split() == ["uroce0"] * 3


def test_dlopen_still_uses_the_callers_runpath(host):
    (host.folder / "plugins").mkdir()
    (host.folder / "plugin.c").write_text("int plugin;")
    (host.folder / "main.c").write_text('#include <dlfcn.h>\nint main() { return !dlopen("plugin.so", RTLD_NOW); }')
    host.admin("cc -shared plugin.c -o plugins/plugin.so")
    host.admin("cc main.c -o main -Wl,--enable-new-dtags,-rpath,$ORIGIN/plugins")
    host.run("./main")


def test_a_verb_that_reaches_the_real_library_is_refused(host):
    """Stands in for a verb that is newer than uroce, by calling the real ibv_query_ece."""
    script = """if True:
        from ctypes import *
        CDLL("librdmacm.so.1")
        ours, real = CDLL(None), CDLL("libmlx5.so.1")
        ours.ibv_get_device_list.restype = POINTER(c_void_p)
        ours.ibv_open_device.restype = c_void_p
        device = c_void_p(ours.ibv_get_device_list(None)[0])
        qp = (c_void_p * 64)(ours.ibv_open_device(device))
        assert cast(real.ibv_query_ece, c_void_p).value != cast(ours.ibv_query_ece, c_void_p).value
        print(real.ibv_query_ece(qp, create_string_buffer(64)), real.mlx5dv_is_supported(device) & 0xff)"""
    assert python(host, script).stdout == "95 0\n"


def test_sysfs_from_the_shell(veth):
    def shell(script):
        result = veth.server.run(["bash", "-ec", f"D=/sys/class/infiniband/uroce0 P=$D/ports/1; {script}"],
                                 options="--netdev lo")
        assert result.stderr == ""
        return result.stdout.splitlines()

    assert shell("ls /sys/class/infiniband; cat /sys/class/infiniband_verbs/*/ibdev") == ["uroce0", "uroce1"] * 2
    assert shell("cat $P/{state,link_layer,gids/[01],gid_attrs/{types,ndevs}/0,pkeys/0} $D/device/net/*/mtu") == [
        "4: ACTIVE", "Ethernet", "0000:0000:0000:0000:0000:ffff:0a4d:0001", "fd77:0000:0000:0000:0000:0000:0000:0001",
        "RoCE v2", "net0", "0xffff", "1500"]
    assert shell("find /dev/infiniband -type c -printf '%f\\n'") == ["rdma_cm", "uverbs0", "uverbs1"]
    assert shell("realpath $P/../../device; readlink $D/device/net/net0") == [
        "/sys/devices/pci7572:00/7572:00:01.0", "/sys/class/net/net0"]
    assert shell("ls -lR $D/ >/dev/null; cp -r $P copy; diff -r $P copy; cat copy/lid") == ["0x0"]
    (guid,) = shell("cat $D/node_guid")
    assert re.search(rf"node_guid:\s+{guid}", veth.server.run("ibv_devinfo").stdout)


def test_sysfs_from_python(host):
    python(host, """if True:
        import glob, os, pathlib
        top = "/sys/class/infiniband"
        assert os.listdir(top) == ["uroce0"] and all(entry.is_dir() for entry in os.scandir(top))
        assert glob.glob(f"{top}/*/device/net/*") == [f"{top}/uroce0/device/net/lo"]
        top = os.path.realpath(f"{top}/uroce0")
        assert [row[:3] for row in os.fwalk(top)] == list(os.walk(top))
        files = [path for path in pathlib.Path(top).rglob("*") if path.is_file()]
        assert len(files) > 30 and all(path.read_text().endswith("\\n") for path in files)""")


@pytest.mark.parametrize("case", ["close", "spawn", "faults before", "faults after", "count", "leave exit",
                                  "leave _exit", "leave quick_exit", "leave execlp", "leave execle"])
def test_a_program_that(linked_host, case):
    linked_host.run(f"guest {case}")


def test_sysfs_from_c(host):
    host.run("guest browse")


def test_a_real_crash_is_still_a_crash(host):
    host.run("prlimit --core=0 guest crash", status=-signal.SIGSEGV)


def test_programs_without_rdma_notice_nothing(host):
    (host.folder / "Makefile").write_text("all: a b\na b:\n\t@mkdir -p $@/infiniband && ls $@\n")
    (host.folder / "Null.java").write_text("""class Null {
        public static void main(String[] words) {
            String nothing = words.length > 0 ? "" : null;
            try { nothing.length(); } catch (NullPointerException caught) { System.out.println("caught"); }
        }
    }""")
    for command in [
        ["bash", "-c", "exec 600</dev/null; ls /proc/self/fd /proc/self/task/*/fdinfo/0 -d | wc -l; ls /proc/self/fd"],
        ["sh", "-c", "grep -E 'Threads|SigCgt|SigBlk' /proc/self/status"],
        ["make", "--always-make"],
        ["/usr/bin/python3", "-c", "import ssl, subprocess; subprocess.run(['echo', 'child'], check=True)"],
        ["java", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData", "Null.java"],
    ]:
        assert host.run(command).output == host.run(command, device=False).output
    assert host.pids() == []


@pytest.mark.parametrize("allocator", ["libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_allocator_that_calls_our_hooks_as_it_starts(host, allocator):
    for order in f"{allocator}:$LD_PRELOAD", f"$LD_PRELOAD:{allocator}":
        assert host.run(["sh", "-c", f"LD_PRELOAD={order} exec guest plain"]).output == ""


def test_fork_from_a_signal_handler_in_a_program_that_uses_no_device(host):
    (host.folder / "main.c").write_text("""
        #include <signal.h>
        #include <sys/wait.h>
        #include <unistd.h>
        static volatile int handled;
        static void spawn(void) { pid_t child = fork(); if (!child) _exit(0); waitpid(child, 0, 0); }
        static void handle(int number) { spawn(); handled++; ualarm(300, 0); }
        int main(void) { signal(SIGALRM, handle); ualarm(300, 0); while (handled < 300) spawn(); }""")
    host.admin("cc main.c -o main")
    host.run("./main")


def test_valgrind_sees_nothing_wrong_in_recovering_from_a_bad_region(host):
    assert "==" not in host.run("valgrind -q robustness a_truncated_file_fails_a_small_request").stderr


def test_under_gdb(host):
    result = host.run("gdb -nx -batch -return-child-result -ex run --args guest plain")
    assert "exited normally" in result.stdout and "SIG" not in result.output


def test_under_valgrind(linked_host):
    assert linked_host.run("valgrind -q --leak-check=full --show-possibly-lost=no guest plain").output == ""


def test_the_connection_manager_under_valgrind(host):
    server = host.start("valgrind -q rping -s -a 127.0.0.1 -C 2 -V", options="--log info")
    server.wait_for("listening on RDMA port")
    client = host.run("valgrind -q rping -c -a 127.0.0.1 -C 2 -V")
    assert "==" not in client.output + server.finish().output


def build_with(compiler, sanitizer, name, folder):
    """Returns the command that runs a sanitized copy of a test program."""
    sources = [PROGRAMS / f"{name}.c", *PROGRAMS.glob(f"{name}/*.c"), *PROGRAMS.glob("support/*.c")]
    output(compiler, "-D_GNU_SOURCE", f"-fsanitize={sanitizer}", *sources, "-libverbs", "-lrdmacm", "-lseccomp",
           "-o", folder / name)
    # Older sanitizers cannot cope with the address randomisation of newer kernels.
    return f"setarch --addr-no-randomize {folder / name}"


def test_under_address_sanitizer(host):
    guest = build_with("gcc", "address", "guest", host.folder)
    for options, case in ("", "plain"), ("--wire", "plain"), ("--log error", "faults after"):
        assert host.run(f"env ASAN_OPTIONS=detect_leaks=1 {guest} {case}", options=options).output == ""


def test_thread_sanitizer_sees_no_access_to_registered_memory(host):
    unordered = build_with("gcc", "thread", "unordered", host.folder)
    for options in ("", "--wire"):
        host.run(unordered, options=options)


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_under_thread_sanitizer(host, compiler):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    transfer = build_with(compiler, "thread", "transfer", host.folder)
    for options in ("", "--wire"):
        ends = Pair(host, host).run(f"{transfer} -m read,events,threads -n 1 -s 20000", options=options)
        assert not any("Sanitizer" in end.output for end in ends)
