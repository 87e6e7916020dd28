"""The tests do not depend on what others have left in /tmp and /dev/shm."""
import os
import shutil
import subprocess
import sys
from pathlib import Path

LEFTOVERS = Path("/tmp/xrc_domain"), Path("/dev/shm/leftover")


def test_leftovers_are_out_of_sight(namespaces, build, tmp_path):
    """Runs a second pytest, for which this one's folders are the machine's."""
    shutil.copy(Path(__file__).with_name("conftest.py"), tmp_path)
    (tmp_path / "test_inner.py").write_text(f"""import os
def test_inner(tmp_path):
    assert not any(map(os.path.exists, {list(map(str, LEFTOVERS))}))
""")
    try:
        for path in LEFTOVERS:
            path.touch()
        inner = subprocess.run([sys.executable, "-m", "pytest", f"--build={build}"], cwd=tmp_path,
                               env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
                               capture_output=True, text=True)
    finally:
        for path in LEFTOVERS:
            path.unlink()
    assert inner.returncode == 0 and "1 passed" in inner.stdout, inner.stdout + inner.stderr
