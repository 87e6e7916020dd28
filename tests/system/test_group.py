"""--group: several users on one fabric."""
import json
import shlex
import subprocess

import pytest

from harness import wait_until
from harness.broker import brokers, kill_broker
from harness.host import has_other_users

pytestmark = pytest.mark.skipif(not has_other_users(), reason="this user namespace has one user")

GROUP, GROUP_ID = "users", 100
SERVICE, CLIENT, OUTSIDER = 61001, 61002, 61003


def start(host, user, command, group=GROUP, **start):
    groups = "--clear-groups" if user in (OUTSIDER, 0) else f"--groups=5,{GROUP_ID}"
    option = ["--group", group] if group else []
    argv = ["setpriv", f"--reuid={user}", f"--regid={user}", groups, "--pdeathsig=KILL", "uroce", "run", *option,
            *host.options, *shlex.split(command)]
    return host.start(argv, device=False, user=0, **start)


def start_member(host, user, group=GROUP):
    member = start(host, user, "member", group, stdin=subprocess.PIPE)
    member.wait_for("^slot")
    return member


@pytest.mark.parametrize("service", [SERVICE, 0])
def test_members_exchange_checked_data(linked_host, link, service):
    server = start(linked_host, service, "transfer -m mixed -n 20")
    server.wait_until(lambda: linked_host.listens(18515), "the server")
    start(linked_host, CLIENT, "transfer -m mixed -n 20 127.0.0.1", group=f" {GROUP_ID} ").finish()
    server.finish()
    assert (linked_host.udp_datagrams() > 20) == (link == "wire")


def test_fabric_grows_under_the_broker_of_another_member(host):
    service = start_member(host, SERVICE)
    server = start(host, CLIENT, "connections serve :: 7000")
    server.wait_for("listening")
    service.kill()
    kill_broker(host)
    wait_until(lambda: brokers(host), "a new broker")
    held = start(host, SERVICE, "connections hold 127.0.0.1 7000")
    held.wait_for("ESTABLISHED")
    for _ in range(10):
        start_member(host, SERVICE)
    server.kill()
    assert "DISCONNECTED" in held.finish().stdout


@pytest.mark.parametrize("first, user, group, words", [
    (GROUP, CLIENT, None, "same --group"),
    (None, CLIENT, GROUP, "same --group"),
    (GROUP, OUTSIDER, None, "same --group"),
    (GROUP, OUTSIDER, str(OUTSIDER), "same --group"),
    (GROUP, SERVICE, None, "differ in --group"),
    (None, SERVICE, GROUP, "differ in --group"),
    (GROUP, CLIENT, "tty", "differ in --group"),
])
def test_everyone_must_have_agreed(host, first, user, group, words):
    member = start_member(host, SERVICE, first)
    assert words in start(host, user, "member", group).finish(125).stderr
    member.popen.stdin.close()
    member.finish()
    start(host, user, "member", group).finish()


@pytest.mark.parametrize("group, words", [(GROUP, "not in group users"), ("nonesuch", "no group 'nonesuch'")])
def test_unusable_group_is_explained(host, group, words):
    assert words in start(host, OUTSIDER, "true", group).finish(2).stderr
    assert words in start(host, OUTSIDER, f"env UROCE_GROUP={group} member", None).finish(1).stderr


def test_members_see_each_others_processes(host):
    member = start_member(host, SERVICE)
    listed = json.loads(start(host, CLIENT, "uroce stat --json").finish().stdout)
    assert [process["pid"] for process in listed["processes"]] == [member.pid]
