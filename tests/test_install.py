"""The package as users install it: in a new environment, outside the checkout."""

import json
import subprocess
import sys
import venv

import pytest
from PIL import Image

from tests.assets import ROOT
from tests.detr_support import detr_checkpoint
from tests.graphs import scene

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def install(folder, *requirements):
    venv.create(folder / "env", with_pip=True, symlinks=True)
    subprocess.run([folder / "env/bin/pip", "install", "--quiet", "--no-compile", *requirements], check=True)

    def run(*arguments):
        return subprocess.run(
            [folder / "env/bin/splitwire", *arguments], cwd=folder, capture_output=True, text=True
        )

    return run


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True, capture_output=True)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs(origin, wheel, tmp_path):
    detr_checkpoint()
    # Older versions of pip refuse a file URL without a host.
    url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)
    requirement = f"{wheel}[all]" if origin == "wheel" else f"splitwire[all] @ {url}"
    result = install(tmp_path, requirement)("demo")
    assert result.returncode == 0, result.stderr
    assert "person" in result.stdout.split()


def test_the_base_install_is_a_client_and_names_the_extras(wheel, squares, squares_server, tmp_path):
    run = install(tmp_path, wheel)
    Image.fromarray(scene(blue=0)).save(tmp_path / "a.png")
    assert json.loads(run("detect", "a.png", "--server", squares_server, "--json").stdout)["labels"] == [
        "blue"
    ]
    assert "'cloud' extra" in run("serve", squares).stderr
    assert "'splitter' extra" in run("inspect", squares.with_suffix(".onnx")).stderr
    assert "'demo' extra" in run("demo").stderr
