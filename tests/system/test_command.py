"""uroce run, env and demo."""
import re
import shutil
import signal
import socket
import subprocess

import pytest

from harness.host import has_other_users

needs_users = pytest.mark.skipif(not has_other_users(), reason="needs a second user")


def shell(host, script, **run):
    return host.run(["sh", "-ec", script], device=False, **run)


def refusal(host, command, status, **run):
    """The one line that a refused command prints."""
    result = host.run(command, device=False, status=status, **run)
    assert result.stdout == ""
    (line,) = result.stderr.splitlines()
    assert line.startswith("uroce: ")
    return line


def copy_of_uroce(stage, folder):
    for part in ("bin", "lib"):
        shutil.copytree(stage / part, folder / part)
    return folder / "bin/uroce"


def test_help_and_version(host):
    assert re.fullmatch(r"uroce \d+\.\d+\.\d+\n", host.run("uroce --version", device=False).stdout)
    commands = re.findall(r"^  (\w+) ", host.run("uroce --help", device=False).stdout, re.MULTILINE)
    assert {"run", "env", "demo", "doctor"} <= set(commands)
    for command in commands:
        assert host.run(["uroce", command, "--help"], device=False).stdout.startswith(f"Usage: uroce {command}")


def test_mistakes_get_one_line(host):
    (host.folder / "text").write_text("")
    for command, status, words in [
        ("uroce ibv_devinfo", 2, "uroce run ibv_devinfo"),
        ("uroce run", 2, "name a program"),
        ("uroce run --bogus true", 2, "'--bogus'"),
        ("uroce run --port", 2, "--port needs a value"),
        ("uroce run --port 70000 true", 2, "1 to 65535"),
        ("uroce run --netdev lo --netdev lo true", 2, "different"),
        ("env UROCE_LINK=iwarp uroce run true", 2, "UROCE_LINK cannot be 'iwarp'"),
        ("uroce run --netdev net9 true", 125, "no interface 'net9'; give --netdev one of: lo"),
        ("uroce run ./text", 126, "Permission denied"),
        ("uroce run no-such-program", 127, "not found"),
        ("uroce run --check strict true", 2, "write --check=strict"),
        ("uroce run --wire off true", 2, "write --wire=off"),
        ("uroce run --wire no-such-program", 127, "not found"),
        ("uroce env true", 2, "uroce run"),
    ]:
        assert words in refusal(host, command, status)


def test_a_run_that_cannot_start_leaves_the_capture_file_alone(host):
    program = host.folder / "program"
    program.write_text("precious")
    assert "not found" in refusal(host, "uroce run --pcap ./program argument", 127, user=0)
    assert program.read_text() == "precious"


@pytest.mark.parametrize("start", ["#!/bin/sh\n", "\x7fELF"])
def test_a_capture_never_replaces_a_program(host, start):
    program = host.folder / "program"
    program.write_text(start)
    assert "overwrite the program" in refusal(host, "uroce run --pcap ./program true", 125, user=0)
    assert program.read_text() == start


def test_the_program_keeps_its_arguments_status_and_signals(host):
    result = host.run("uroce run --wire sh -c 'echo \"$@\"; exit 7' sh --port --help", device=False, status=7)
    assert (result.stdout, result.stderr) == ("--port --help\n", "")
    host.run("sh -c 'kill -TERM $$'", status=-signal.SIGTERM)


def test_options_become_variables(host):
    host.admin("ip link add net0 type veth peer name net1")
    options = "--netdev net0 --netdev=lo --wire --port 5000 --extensions off --check=strict --pcap out.pcap --log error"
    lines = host.run("env", options=options, env={"UROCE_NETDEV": "net1", "UROCE_PORT": "bad"}).stdout.splitlines()
    assert {"UROCE_NETDEV=net0,lo", "UROCE_WIRE=on", "UROCE_PORT=5000", "UROCE_EXTENSIONS=off", "UROCE_CHECK=strict",
            f"UROCE_PCAP={host.folder}/out.pcap", "UROCE_LOG=error"} <= set(lines)


def test_an_interface_that_is_down_gets_a_warning(host):
    host.admin("ip link set lo down")
    assert "ip link set lo up" in host.run("true").stderr


def test_an_address_without_a_lid_is_refused(host):
    host.admin("ip -batch -", "link add net0 type veth peer name net1\naddress add 10.9.192.0/16 dev net0\n")
    assert "10.9.192.0/16 on net0 cannot have a LID" in refusal(host, "uroce run --link ib --netdev net0 true", 125)
    assert "no IPv4 address" in refusal(host, "uroce run --link opa --netdev net1 true", 125)


def test_a_port_held_by_another_program(host):
    with host.entered(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as holder:
        holder.bind(("0.0.0.0", 4791))
        assert re.search("port 4791 .* another program.*--port", refusal(host, "uroce run true", 125))
        host.run("true", options="--port 4792")


@needs_users
def test_a_port_held_by_another_user(host):
    host.serve("ibv_rc_pingpong -g 0", 18515, user=0)
    assert re.search("port 4791 .* user root.*--port", refusal(host, "uroce run true", 125))


def test_a_static_program_gets_a_warning(host):
    subprocess.run(["cc", "-static", "-xc", "-", "-o", host.folder / "static"], input=b"int main() {}", check=True)
    assert "statically linked" in host.run("static", env={"PATH": f"{host.env['PATH']}:{host.folder}"}).stderr


@needs_users
def test_a_setuid_program_gets_a_warning(host):
    shutil.copy("/bin/true", host.folder)
    (host.folder / "true").chmod(0o4755)
    assert "setuid" in host.run("./true").stderr
    assert host.run("./true", user=0).stderr == ""


def test_the_library_is_found_through_links_and_odd_paths(host, stage):
    (host.folder / "link").symlink_to(copy_of_uroce(stage, host.folder / "it's a $path"))
    assert "uroce0" in host.run("./link run sh -c 'cd /; ibv_devices'", device=False).stdout
    assert "uroce0" in shell(host, 'eval "$(./link env)"; ibv_devices').stdout
    assert "verified" in host.run("./link demo", device=False).stdout

    assert "no colon" in refusal(host, [copy_of_uroce(stage, host.folder / "a:b"), "run", "true"], 125)
    shutil.rmtree(host.folder / "a:b/lib")
    assert "cannot read" in refusal(host, [host.folder / "a:b/bin/uroce", "run", "true"], 125)


def test_env_is_quoted_and_idempotent(host, stage):
    name = "a'b \"$(touch made)\" `c`\\.pcap"
    script = 'eval "$(uroce env --pcap "$NAME")"; env >first; eval "$(uroce env)"; env | cmp - first; cat first'
    lines = shell(host, script, env={"NAME": name, "LD_PRELOAD": "libm.so.6 libz.so.1", "ASAN_OPTIONS": "a=1"})
    assert {f"UROCE_PCAP={host.folder}/{name}", f"LD_PRELOAD=libm.so.6:libz.so.1:{stage}/lib/uroce/liburoce.so",
            "ASAN_OPTIONS=verify_asan_link_order=0:a=1"} <= set(lines.stdout.splitlines())
    assert not (host.folder / "made").exists()


def test_env_for_github(host):
    lines = host.run("uroce env --github --port 5000", device=False).stdout.splitlines()
    variables = dict(line.split("=", 1) for line in lines)
    assert variables["UROCE_PORT"] == "5000"
    assert "uroce0" in host.run("ibv_devices", device=False, env=variables).stdout
    assert "line break" in refusal(host, ["uroce", "env", "--github", "--pcap", "a\nB=c"], 1)


def test_a_bad_variable_leaves_no_device(host):
    result = host.run("env UROCE_PORT=none ibv_devices")
    assert "uroce0" not in result.stdout and "UROCE_PORT cannot be 'none'" in result.stderr


def test_demo(linked_host, link):
    result = linked_host.run(["uroce", "demo", *linked_host.options], device=False)
    assert len(re.findall(r"MiB verified +[\d.]+ GB/s", result.stdout)) == 3 and result.stderr == ""
    assert link == "shm" or linked_host.udp_datagrams() > 1000


def test_a_second_fault_says_that_it_replaces_the_first(host):
    result = host.run("printenv UROCE_FAULT", options="--fault drop=1%,seed=1 --fault dup=1%,seed=1")
    assert result.stdout == "dup=1%,seed=1\n" and re.search("'dup=1%.* replaces .*'drop=1%.*comma", result.stderr)
    assert "replaces" not in host.run("true", options="--fault dup=1%", env={"UROCE_FAULT": "drop=1%"}).stderr
