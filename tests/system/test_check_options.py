"""--check on code that one does not own: --check-skip, --check-suppress and --check-report, and beside sanitizers."""
import json
import os
import re
import shutil
import subprocess

import pytest

from harness.recipes import ROOT
from test_check import STRICT_STATUS, findings
from test_preload import build_with
from test_software_mpi import write_script

USAGE = 2
STALE = "hazards unmapped faulty"


def kinds(host, options, command=STALE):
    host.run(command, options=f"--check-report findings {options}")
    found = {finding["kind"] for finding in findings(host)}
    (host.folder / "findings").unlink()
    return found


def suppressing(host, text):
    (host.folder / "list").write_bytes(text if isinstance(text, bytes) else text.encode())
    return "--check-suppress list"


@pytest.mark.parametrize("skipped, left", [("path-mtu", {"stale-mr", "leak"}), ("leak", {"stale-mr"}),
                                           ("' Stale_MR , '", {"leak"}), ("leak,stale-mr", set())])
def test_skipped_kinds_are_left_out(host, skipped, left):
    assert kinds(host, f"--check-skip {skipped}") == left


def test_what_is_left_out_is_neither_printed_nor_failed(host):
    assert host.run(STALE, options=f"--check=strict --check-skip leak {suppressing(host, 'stale-mr:*')}").stderr == ""


@pytest.mark.parametrize("line, left", [
    ("stale-mr:replace", {"leak"}), ("stale-mr:write_from", {"leak"}), ("stale-mr:cach*", {"leak"}),
    ("leak:hazards", {"stale-mr"}), ("leak:*/programs/hazards", {"stale-mr"}), ("leak, stale-mr : main", set()),
    ("*:hazards", set()), ("stale-mr:write", {"stale-mr", "leak"}), ("path-mtu:hazards", {"stale-mr", "leak"}),
    ("# *:hazards", {"stale-mr", "leak"}), ("", {"stale-mr", "leak"})])
def test_a_suppression_names_kinds_and_a_function_or_file(host, line, left):
    assert kinds(host, suppressing(host, line)) == left


def test_a_library_is_known_without_its_version(host, stage):
    shutil.copy(stage / "programs/hazards", host.folder / "libthing.so.1.2")
    assert kinds(host, suppressing(host, "*:libthing"), "./libthing.so.1.2 unmapped faulty") == set()


def test_a_cxx_function_is_known_by_its_name(host):
    (host.folder / "pool.cc").write_text("""#include <infiniband/verbs.h>
        namespace vendor { struct Pool { static void put(int); }; }
        void vendor::Pool::put(int index) { ibv_alloc_pd(ibv_open_device(ibv_get_device_list(nullptr)[index])); }
        int main() { vendor::Pool::put(*new int(0)); }""")
    subprocess.run(["c++", "-rdynamic", "pool.cc", "-libverbs", "-o", "pool"], cwd=host.folder, check=True)
    assert kinds(host, suppressing(host, "leak:vendor::Pool::get"), "./pool") == {"leak"}
    assert kinds(host, suppressing(host, "leak:vendor::Pool::put"), "./pool") == set()


@pytest.mark.parametrize("text", ["leak:hazards\r\nstale-mr:replace\r\n", "\ufeffleak:hazards\nstale-mr:replace",
                                  "# ours\n\n  LEAK : Hazards\t# why\n \nStale-MR:REPLACE \n",
                                  "leak:hazards\rstale-mr:replace\r", b"# caf\xe9\nleak:hazards\nstale-mr:replace\n"])
def test_the_file_reads_the_same_however_it_was_saved(host, text):
    assert kinds(host, suppressing(host, text)) == set()


@pytest.mark.parametrize("text, problem", [
    ("leak:a\r\n\r\nleek:b", "list, line 3: 'leek' is no kind of finding; the kinds are stale-mr,"),
    ("leak", "line 1: expected a kind, a colon and a function"), ("leak: # none", "line 1: expected"),
    (":main", "line 1: expected"), ("leak:a".encode("utf-16"), "UTF-16"), ("#" * (1 << 20) + "\n", "at most 1 MiB")],
    ids=["kind", "colon", "pattern", "no-kind", "utf-16", "size"])
def test_a_bad_file_is_refused(host, text, problem):
    assert problem in host.run("true", options=suppressing(host, text), status=USAGE).stderr


@pytest.mark.parametrize("options, status, problem", [
    ("--check-skip leak,leek", USAGE, "'leek' is no kind"), ("--check-suppress absent", USAGE, "cannot read absent"),
    ("--check-suppress .", USAGE, "Is a directory"), ("--check-report absent/file", 125, "cannot write absent/file"),
    ("--check-report /bin/true", 125, "would write into the program"), ("--check-report -", 125, "standard output")])
def test_bad_options_are_refused(host, options, status, problem):
    assert problem in host.run("true", options=options, status=status).stderr


def test_a_bad_variable_hides_no_finding(host):
    process = host.run(f"env UROCE_CHECK_SUPPRESS=absent {STALE}", options="--check=strict", status=STRICT_STATUS)
    assert "UROCE_CHECK_SUPPRESS: cannot read absent" in process.stderr and "[stale-mr]" in process.stderr


@pytest.mark.parametrize("option, status", [("--chec", 0), ("--c", 0), ("--ch=strict", STRICT_STATUS)])
def test_abbreviations_of_check(host, option, status):
    assert "[stale-mr]" in host.run(STALE, options=option, status=status).stderr


def test_one_report_for_a_tree_of_processes(host):
    script = f"cd / && for i in $(seq 12); do {STALE} & done; wait"
    options = f"--log off --check-report findings {suppressing(host, 'leak:hazards')}"
    assert host.run(["sh", "-c", script], options=options).output == ""
    assert [finding["kind"] for finding in findings(host)] == ["stale-mr"] * 12
    assert len({finding["pid"] for finding in findings(host)}) == 12


def test_a_later_run_adds_to_the_report(host):
    for command, count in ("true", 0), (STALE, 1), ("true", 1), (STALE, 2):
        host.run(command, options="--check-skip leak --check-report findings")
        assert len(findings(host)) == count


def test_any_name_stays_text(host, stage):
    name = b'a"b\\c\n\x1b\xc3\xa9\xe2\x80\xa8\xf0\x9f\x98\x80\xff\xc0\x80\xed\xa0\x80\xe2\x82'
    shutil.copy(stage / "programs/hazards", host.folder / os.fsdecode(name))
    process = host.run([f"./{os.fsdecode(name)}", "unmapped", "faulty"],
                       options="--check-skip leak --check-report findings")
    finding = json.loads((host.folder / "findings").read_text(encoding="ascii"))
    assert finding["program"] == './a"b\\c\n\x1b\xe9\u2028\U0001f600' + "\ufffd" * 8
    assert finding["sites"][0]["frames"][0]["module"] == finding["program"]
    assert "\x1b" not in process.stderr


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_beside_a_sanitizer(host, sanitizer):
    hazards = "env ASAN_OPTIONS=detect_leaks=0 " + build_with("gcc", sanitizer, "hazards", host.folder)
    for options in "", "--check=strict --check-skip leak":
        assert host.run(f"{hazards} among_busy_threads fixed", options=options).stderr == ""
    assert kinds(host, "--check-skip leak", f"{hazards} unmapped faulty") == {"stale-mr"}


def test_the_commands_of_the_ci_page(host):
    page = (ROOT / "docs/ci.md").read_text()
    (host.folder / "uroce.supp").write_text(re.search(r"```text\n(.*?)```", page, re.DOTALL)[1])
    commands = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    write_script(host.folder / "run-tests", "exec mistakes flushed")
    for command in commands:
        host.run(["sh", "-ec", command], device=False)
    write_script(host.folder / "run-tests", f"{STALE} || true")
    host.run(["sh", "-ec", commands[0]], device=False, status=1)
