"""Recipes whose software is large. Their make targets fetch it."""
import json
import re
import shutil
import subprocess

import pytest
import yaml

from harness.counters import counters_by_process
from harness.recipes import AS_ROOT, ROOT, block, recipe, slow
from test_software_mpi import check_sizes, write_script

pytestmark = slow


@pytest.mark.parametrize("package, heading", [("mpich", "MPICH"), ("openmpi", "Open MPI 5")])
def test_mpi(host, build, package, heading):
    prefix, largest = build / package, 1 << 20
    subprocess.run(["cc", "-O2", f"-I{prefix}/include", "-o", host.folder / "check",
                    ROOT / "tests/software/mpi_check.c", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"],
                   check=True)
    write_script(host.folder / "program", f"exec ./check {largest}")
    env = AS_ROOT | {"UROCE_LOG": "info", "PATH": f"{prefix}/bin:{host.env['PATH']}"}
    for line in recipe(heading):
        # The packages hold their own path, which nobody may be unable to read.
        job = host.run(line, device=False, user=0, env=env, timeout=300)
        check_sizes(job, 2, largest)
        ranks = counters_by_process(job).values()
        assert len(ranks) == 2 and all(rank["sent_bytes"] >= largest for rank in ranks), ranks


def test_ceph(host):
    shutil.copytree(ROOT / "examples", host.folder / "examples")
    assert "The object came back intact" in host.run(*recipe("Ceph"), device=False, timeout=300).stdout
    processes = json.loads((host.folder / "stat.json").read_text())["processes"]
    osds = [process for process in processes if process["name"] == "ceph-osd"]
    assert [osd["host"] for osd in osds] == ["host2", "host3"]
    assert all(osd["devices"][0]["counters"]["rcvd_bytes"] >= 16 << 20 for osd in osds)


def test_compose_accepts_the_file(host, build):
    job = host.run([build / "checkers/bin/docker-compose", "-f", ROOT / "examples/containers/compose.yaml", "config"],
                   device=False, user=0)
    for service in yaml.safe_load(job.stdout)["services"].values():
        assert service["build"]["context"] == str(ROOT) and (ROOT / service["build"]["dockerfile"]).is_file()


def test_actionlint(host, build):
    """It reads an action only as a workflow uses it, so the steps are also given to it as a workflow of their own."""
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    inputs = {name: {"type": "string"} for name in action["inputs"]}
    as_workflow = {"on": {"workflow_call": {"inputs": inputs}},
                   "jobs": {"steps": {"runs-on": "ubuntu-24.04", "steps": action["runs"]["steps"]}}}
    for folder in ".git", ".github/workflows", "uroce":
        (host.folder / folder).mkdir(parents=True)
    shutil.copy(ROOT / "action.yml", host.folder / "uroce")
    (host.folder / ".github/workflows/steps.yml").write_text(yaml.safe_dump(as_workflow))
    workflow = host.folder / ".github/workflows/recipe.yml"
    workflow.write_text(block("GitHub Actions", language="yaml"))
    host.run([build / "checkers/bin/actionlint"], device=False, user=0)

    workflow.write_text(workflow.read_text().replace("options:", "misspelt:"))
    assert "misspelt" in host.run([build / "checkers/bin/actionlint"], device=False, user=0, status=1).stdout


def test_the_actions_steps(host):
    """A second job finds the cache, and so builds nothing."""
    steps = yaml.safe_load((ROOT / "action.yml").read_text())["runs"]["steps"]
    files = {name: host.folder / name for name in ("GITHUB_OUTPUT", "GITHUB_PATH", "GITHUB_ENV")}

    def run_job(conditions):
        env = files | {"GITHUB_ACTION_PATH": ROOT, "RUNNER_TEMP": host.folder / "runner", "PATH": "/usr/bin:/bin",
                       "OPTIONS": "--name mlx5_ --fault 'drop=1%, seed=7'"}
        for file in files.values():
            file.write_text("")
        for step in steps:
            if "run" in step and step.get("if") in (None, "inputs.environment == 'true'", *conditions):
                host.run(["bash", "-eo", "pipefail", "-c", step["run"]], device=False, user=0, env=env, timeout=900)
                env["PATH"] = ":".join([*files["GITHUB_PATH"].read_text().split(), "/usr/bin:/bin"])
        env |= dict(line.split("=", 1) for line in files["GITHUB_ENV"].read_text().splitlines())
        assert "mlx5_0" in host.run("ibv_devices", device=False, user=0, env=env).stdout
        assert env["UROCE_FAULT"] == "drop=1%, seed=7"
        return files["GITHUB_OUTPUT"].read_text()

    key = run_job(["steps.cache.outputs.cache-hit != 'true'"])
    shutil.rmtree(host.folder / "runner")
    assert re.fullmatch(r"key=uroce-\w+-[0-9a-f]{64}\n", key) and run_job([]) == key
