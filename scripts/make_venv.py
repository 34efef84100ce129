"""Makes the project's virtual environment, or says what this Python lacks for it."""

import importlib.util
import shutil
import sys
import venv

folder = sys.argv[1]
if not (3, 10) <= sys.version_info[:2] <= (3, 12):
    sys.exit(
        f"This is Python {sys.version.split()[0]}. Choose 3.10, 3.11 or 3.12: make PYTHON=python3.12 ..."
    )
if importlib.util.find_spec("ensurepip") is None:
    sys.exit("This Python has no ensurepip. On Debian and Ubuntu: sudo apt install python3-venv")
try:
    venv.create(folder, with_pip=True, symlinks=True)
except BaseException:
    # make would take a half-made environment for a finished one.
    shutil.rmtree(f"{folder}/bin", ignore_errors=True)
    raise
