import shutil
import subprocess

import pytest

from tests.deploy.programs import DEPLOY, write_program


@pytest.mark.parametrize(
    ("nvidia_smi", "extra"),
    [
        ("echo '580.65.06, 9.0'", "cuda13"),
        ("echo '580.65.06, 7.5'", "cuda13"),
        ("echo '1000.1, 12.0'", "cuda13"),
        ("echo '579.99.01, 9.0'", "cuda12"),
        ("echo '580.65.06, 7.0'", "cuda12"),
        ("echo '580.65.06, 7.0'; echo '580.65.06, 9.0'", "cuda12"),
        ("echo 'NVIDIA-SMI has failed: no driver is loaded.'; exit 9", "cuda13"),
        (None, "cuda13"),
    ],
)
def test_extra_suits_the_driver_and_the_oldest_card(tmp_path, nvidia_smi, extra):
    (tmp_path / "awk").symlink_to(shutil.which("awk"))
    if nvidia_smi:
        query = "--query-gpu=driver_version,compute_cap --format=csv,noheader"
        write_program(tmp_path / "nvidia-smi", f'[ "$*" = "{query}" ] || exit 2\n{nvidia_smi}')
    command = ["/bin/sh", DEPLOY / "cuda-extra"]
    assert subprocess.check_output(command, env={"PATH": tmp_path}, text=True) == f"{extra}\n"
