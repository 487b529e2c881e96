import subprocess
import sys

import pytest

from tests.support.jobs import manifest
from tests.support.paths import ROOT
from tests.support.training import SHORT_RUN
from trainmaster.api.documents import dump_documents

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(1800)]


def test_it_trains_when_installed_from_a_wheel_and_from_git(tmp_path, data):
    def run(*arguments):
        subprocess.run(arguments, check=True, cwd=tmp_path)

    (tmp_path / "job.yaml").write_text(dump_documents([manifest(**SHORT_RUN)]))
    run(sys.executable, "-m", "venv", "venv")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT)
    origins = {
        "wheel": f"{next(tmp_path.glob('*.whl'))}[trainer]",
        "git": f"trainmaster[trainer] @ git+file://localhost{ROOT}",
    }
    for name, requirement in origins.items():
        run("venv/bin/pip", "install", "-q", "-c", ROOT / "constraints.txt", requirement)
        run("venv/bin/trainmaster", "run", "job.yaml", f"--volume=data={data}", f"--volume=models={name}")
        assert (tmp_path / name / "demo/model/model.safetensors").exists()
        run("venv/bin/pip", "uninstall", "-qy", "trainmaster")
