"""The recipes with several hosts or containers, and the README's examples."""
import json
import re
import shutil
import subprocess

import pytest
import yaml

from harness.counters import check_moved, counters
from harness.recipes import ROOT, block, recipe, sections

INFO = {"UROCE_LOG": "info"}


def build_example(host, name, *flags):
    subprocess.run(["cc", "-Wall", "-Werror", "-g", "-o", host.folder / name, f"examples/{name}.c", *flags], cwd=ROOT,
                   check=True)
    (host.folder / name).chmod(0o755)


def type_in(host, lines):
    """A person waits for perftest's server to listen, on whichever host, before starting its client."""
    def pause(line):
        there = re.match(r"uroce on \w+|", line)[0]
        return f"\nuntil {there} ss -Hltn sport 18515 | grep -q .; do sleep 0.02; done" if line.endswith("&") else ""
    lines = [line.split("#")[0].strip() for line in lines.splitlines()]
    script = "".join(f"{line}{pause(line)}\n" for line in lines)
    shell = host.start("bash -e", device=False, stdin=subprocess.PIPE, env=INFO | {"SHELL": "/bin/bash"})
    shell.popen.stdin.write(script.encode())
    shell.popen.stdin.close()
    return shell.finish()


def test_the_readmes_first_programs(host):
    job = type_in(host, block("Run a program", "README.md"))
    assert "hca_id:\turoce0" in job.stdout and counters(job)["sent_bytes"] >= 1000 * 65536


def test_the_readmes_lab(host):
    job = type_in(host, block("A cluster in one command", "README.md"))
    assert counters(job)["sent_bytes"] >= 1000 * 65536 and not counters(job)["shm_sent_bytes"]
    assert "host1 is cut off from host3,host4" in job.stdout


def test_the_readmes_bug(host):
    def without_numbers(text):
        return re.sub(r"0x\w+", "", text).split()
    shutil.copytree(ROOT / "examples", host.folder / "examples")
    job = host.run(["sh", "-ec", block("A caught bug", "README.md")], device=False)
    shown = sections("README.md")["A caught bug"].split("```")[3]
    assert without_numbers(job.stderr) == without_numbers(shown)


@pytest.mark.parametrize("heading, page", [("Failover under UCX", "docs/recipes.md"), ("A failover", "README.md")])
def test_failover(host, build, newer_rdma_core, heading, page):
    libraries = newer_rdma_core["LD_LIBRARY_PATH"]
    build_example(host, "failover", f"-I{build}/newer-rdma-core/include", f"-L{libraries}", f"-Wl,-rpath,{libraries}",
                  "-lucp", "-lucs")
    job = host.run(*recipe(heading, page), device=False, env=INFO)
    assert "10 rounds of 4194304 bytes came back intact" in job.stdout
    assert re.search(r"IBV_WC_RETRY_EXC_ERR: the port of host2 on rail\d is down", job.stderr)
    sent = [int(size) for size in re.findall(r"uroce\d counters .* sent_bytes=(\d+)", job.stderr)]
    assert len(sent) == 2 and min(sent) > 8 << 20 and sum(sent) >= 40 << 20


def test_qemu(host):
    shutil.copytree(ROOT / "examples", host.folder / "examples")
    job = host.run(*recipe("QEMU"), device=False, env=INFO)
    assert "The 64 MiB of RAM are the same on both hosts" in job.stdout
    check_moved(64 << 20, job)


def test_two_containers(network):
    """Each is process 1 of its own namespaces, with a default route, a name and no capability, as under Compose."""
    folder = ROOT / "examples/containers"
    entry_point = json.loads(re.search("^ENTRYPOINT (.*)", (folder / "Dockerfile").read_text(), re.MULTILINE)[1])
    services = yaml.safe_load((folder / "compose.yaml").read_text())["services"]
    hosts = dict(zip(services, network.bridge(2)))
    (network.folder / "hosts").write_text("".join(f"{host.ipv4} {name}\n" for name, host in hosts.items()))

    def start(name):
        host = hosts[name]
        host.options.clear()
        host.admin("mount --bind hosts /etc/hosts")
        host.admin(f"ip route add default via 10.77.0.254 dev {host.netdev}")
        container = "unshare --pid --ipc --uts --fork --kill-child --mount-proc setpriv --bounding-set=-all".split()
        return host.start([*container, *entry_point, *services[name]["command"]], device=False, user=0, env=INFO)
    server = start("server")
    server.wait_for("listening on RDMA port")
    client = start("client").finish()
    server.finish()
    assert client.stdout.count("ping data") == 10 and hosts["client"].udp_datagrams()


@pytest.mark.parametrize("page", ["README.md", "docs/recipes.md"])
def test_every_command_is_run_by_a_test_or_marked(page):
    """A test takes a section's one block by its heading."""
    tests = "".join(path.read_text() for path in (ROOT / "tests/system").glob("test_*.py"))
    for heading, text in sections(page).items():
        blocks = len(re.findall(r"```\w", text))
        assert not blocks or "**not run**" in text or (blocks == 1 and f'"{heading}"' in tests), heading
