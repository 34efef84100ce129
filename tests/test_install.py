"""The package as users install it: in a new environment, outside the checkout."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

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


def resolve_for_jetpack_6(*arguments):
    """Wheels only. Unlike pip, uv evaluates environment markers for the target."""
    target = ["--python-version=3.10", "--python-platform=aarch64-manylinux_2_35", "--only-binary=:all:"]
    uv = [Path(sys.executable).with_name("uv"), "pip", "compile", "--python", sys.executable]
    # uv does not read pip's settings.
    index = {"UV_DEFAULT_INDEX": os.environ["PIP_INDEX_URL"]} if "PIP_INDEX_URL" in os.environ else {}
    return subprocess.run(
        [*uv, "--quiet", "--no-annotate", "--no-header", *target, *arguments, "pyproject.toml"],
        cwd=ROOT,
        env=index | dict(os.environ),
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("pins", [[], ["--constraint=constraints.txt"]], ids=["newest", "pinned"])
def test_the_base_install_resolves_to_wheels_for_jetpack_6(pins):
    result = resolve_for_jetpack_6(*pins)
    assert result.returncode == 0, result.stderr
    names = {line.partition("==")[0] for line in result.stdout.split()}
    # Only Python 3.10 needs tomli, so it shows whose markers were evaluated.
    assert {"av", "grpcio", "numba", "onnxruntime", "tomli"} <= names
    assert not [name for name in names if name.startswith(("mxnet", "nvidia", "tensorrt", "torch"))]


def test_the_resolver_notices_a_package_without_a_wheel_for_jetpack_6():
    result = resolve_for_jetpack_6("--extra=mxnet-cu112")
    assert result.returncode == 1
    assert "mxnet-cu112" in result.stderr
    assert "aarch64" in result.stderr


def test_the_base_install_is_a_client_and_names_the_extras(wheel, squares, squares_server, tmp_path):
    run = install(tmp_path, wheel)
    Image.fromarray(scene(blue=0)).save(tmp_path / "a.png")
    assert json.loads(run("detect", "a.png", "--server", squares_server, "--json").stdout)["labels"] == [
        "blue"
    ]
    assert "'cloud' extra" in run("serve", squares).stderr
    assert "'splitter' extra" in run("inspect", squares.with_suffix(".onnx")).stderr
    assert "'demo' extra" in run("demo").stderr
