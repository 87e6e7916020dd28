"""scripts/check-layers.py finds the faults that are planted in a small tree."""
import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/check-layers.py"
CLEAN = {
    "base/list.h": "int list_length(void);",
    "base/list.c": "#include <string.h>\nint list_length(void) { return 1; }\nint size(char *s) { return strlen(s); }",
    "os/sys.c": "#include <unistd.h>\nint count;\nvoid sys_close(void) { close(count++); }",
    "engine/worker.c": """#include "base/list.h"
        /*
        #include "verbs/qp.h"
        */
        _Thread_local int depth, width = 1;
        int (*const operations[])(void) = {list_length};""",
    "verbs/qp.h": "int qp_count(void);",
    "verbs/qp.c": "int qp_limit;\nint qp_count(void) { return qp_limit; }",
    "preload/hooks.c": '__attribute__((visibility("default"))) int close(int fd) { return fd; }',
}
INCLUDES = "includes verbs/qp.h"


def check(folder, planted):
    """Compiles as the release build does, and returns the faults."""
    entries = []
    for number, (name, text) in enumerate((CLEAN | planted).items()):
        path = folder / "src" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
        if path.suffix == ".c":
            command = f"gcc -Isrc -O2 -fPIC -flto -ffat-lto-objects -fvisibility=hidden -o {number}.o -c src/{name}"
            entries.append({"directory": str(folder), "file": str(path), "command": command})
    for entry in entries:
        subprocess.run(entry["command"].split(), cwd=folder, check=True)
    (folder / "compile_commands.json").write_text(json.dumps(entries))
    result = subprocess.run([sys.executable, SCRIPT, folder / "src", folder], capture_output=True, text=True)
    assert result.returncode == (1 if result.stderr else 0)
    return result.stderr.splitlines()


def test_a_clean_tree_passes(tmp_path):
    assert check(tmp_path, {}) == []


def test_each_planted_fault_is_reported_once(tmp_path):
    planted = {
        "engine/plain.h": ('#include "verbs/qp.h"', INCLUDES),
        "engine/angled.h": ("  #  include<verbs/qp.h>", INCLUDES),
        "link/udp/relative.h": ('#include "../../verbs/qp.h"', INCLUDES),
        "diag/detour.h": ('#include "base/../verbs/./qp.h"', INCLUDES),
        "diag/absolute.h": (f'#include "{tmp_path}/src/verbs/qp.h"', INCLUDES),
        "diag/split.h": ('#include /* why */ \\\n"verbs/qp.h"', INCLUDES),
        "diag/macro.h": ('#define HEADER "verbs/qp.h"\n#include HEADER', INCLUDES),
        "diag/call.c": ("int qp_count(void);\nint a(void) { return qp_count(); }", "uses qp_count from verbs/qp.c"),
        "diag/data.c": ("extern int qp_limit;\nint b(void) { return qp_limit; }", "uses qp_limit from verbs/qp.c"),
        "base/call.c": ("#include <unistd.h>\nvoid c(void) { close(0); }", "uses close,"),
        "wire/clock.c": ("#include <time.h>\nlong d(void) { return time(0); }", "uses time,"),
        "transport/call.c": ("#include <unistd.h>\nvoid e(void) { syscall(0); }", "uses syscall,"),
        "cm/lock.c": ("#include <pthread.h>\nvoid f(void *m) { pthread_mutex_lock(m); }", "uses pthread_mutex_lock,"),
        "engine/global.c": ("int rounds = 1;", "rounds is a mutable"),
        "link/static.c": ("static int sent;\nint g(void) { return sent++; }", "sent is a mutable"),
        "link/pointer.c": ('const char *label = "udp";', "label is a mutable"),
        "transport/local.c": ("int h(void) { static int cached; return cached++; }", "cached.0 is a mutable"),
    }
    faults = check(tmp_path, {name: text for name, (text, _) in planted.items()})
    assert len(faults) == len(planted), faults
    for name, (_, message) in planted.items():
        assert any(fault.startswith(f"{name}: {message}") for fault in faults), (name, faults)


@pytest.mark.parametrize("name", ["device/device.h", "loose.h"])
def test_what_belongs_to_no_layer_is_refused(tmp_path, name):
    assert check(tmp_path, {name: ""}) == [f"{Path(name).parts[0]}: is not a layer"]
