"""The Makefile installs a build of JAX that the machine's GPU can run."""

import os
import pathlib
import shutil
import subprocess

import pytest

ROOT = pathlib.Path(__file__).parent.parent

# A driver from before 510 refuses to be asked for the compute capability.
NVIDIA_SMI = """#!/bin/sh
case "$*" in
  *compute_cap*) [ -n "{capability}" ] || {{ echo 'Not a valid field.'; exit 2; }}
                 echo "{driver}, {capability}" ;;
  *) [ -n "{driver}" ] || {{ echo 'No devices were found'; exit 6; }}
     echo "{driver}" ;;
esac
"""


@pytest.mark.skipif(shutil.which("make") is None, reason="make is not installed")
@pytest.mark.parametrize(
    ("driver", "capability", "extras", "is_refused"),
    [
        ("580.65.06", "7.5", "examples,cuda13", False),
        ("580.65.06", "7.0", "examples,cuda12", False),
        ("575.57.08", "12.0", "examples,cuda12", False),
        ("525.60.13", "5.2", "examples,cuda12", False),
        ("535.54.03", "5.0", "examples", True),
        ("520.61.05", "8.0", "examples", True),
        ("470.256.02", "", "examples", True),
        ("", "", "examples", False),
    ],
)
def test_the_extra_suits_the_card_and_its_driver(tmp_path, driver, capability, extras, is_refused):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(NVIDIA_SMI.format(driver=driver, capability=capability))
    tool.chmod(0o755)
    result = subprocess.run(
        ["make", "--dry-run", "demo", f"VENV={tmp_path / 'venv'}"],
        cwd=ROOT,
        env={"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert f'".[{extras}]"' in result.stdout
    assert result.stderr.count("Installing for the CPU") == is_refused
    assert driver in result.stderr or not is_refused
