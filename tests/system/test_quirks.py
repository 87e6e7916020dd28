"""Quirks are logged, and --quirks off disables them. test_software.py shows that the libraries work with them."""
import re
import shutil

import pytest

INFO = "--log info"
FENCE, ARMING = "key 0xff is sent empty", "arming a CQ that is not empty"


def check_logged(process, library, effects):
    lines = re.findall(r"^uroce: quirk for (.*)", process.stderr, re.MULTILINE)
    assert len(lines) == len(effects), process
    for line, effect in zip(lines, effects):
        assert line.startswith(library) and effect in line and "--quirks off" in line


@pytest.mark.parametrize("name, effects", [("libuct_ib.so.0", [FENCE, ARMING]), ("mca_btl_openib.so", [ARMING]),
                                           ("other.so", [])])
def test_a_quirk_is_logged_at_info(host, stage, name, effects):
    """uroce knows a library by the name of the file that opens the device, so a renamed program stands in for it."""
    shutil.copy(stage / "programs/late_arm", host.folder / name)
    check_logged(host.run(f"./{name}", options=INFO), name, effects)
    assert host.run(f"./{name}").stderr == ""


def test_each_is_logged_once_however_often_it_is_used(host):
    check_logged(host.run("ucx_info -e -u t -d", options=INFO), "libuct_ib.so", [FENCE, ARMING])
    check_logged(host.run("fabric_port msg 127.0.0.1 7001 7002", options=INFO), "libfabric.so",
                 ["hides the loopback flag", "binding port 0"])


@pytest.mark.parametrize("off", [{"options": f"{INFO} --quirks off"}, {"options": INFO, "env": {"UROCE_QUIRKS": "no"}}])
def test_without_quirks_arming_raises_no_event(host, stage, off):
    shutil.copy(stage / "programs/late_arm", host.folder / "libuct_ib.so.0")
    result = host.run("./libuct_ib.so.0", **off)
    assert result.stdout == "no event\n" and "quirk" not in result.stderr


def test_without_quirks_libfabric_skips_loopback(host):
    assert "FI_EP_MSG" in host.run("fi_info -p verbs").stdout
    result = host.run("fi_info -p verbs", options=f"{INFO} --quirks off", status=None)
    assert "FI_EP_MSG" not in result.stdout and "quirk" not in result.stderr


def test_env_and_demo_take_the_option(host):
    assert re.search(r"UROCE_QUIRKS='?off", host.run("uroce env --quirks off", device=False).stdout)
    assert "--quirks on|off" in host.run("uroce demo --help", device=False).stdout
