"""Set up .venv, then run the demo, the tests or the benchmarks, or build the manual.

python scripts/run.py demo
python scripts/run.py test [pytest's arguments]
python scripts/run.py bench [GROUP ...] [--quick] [--markdown]
python scripts/run.py docs
"""

import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PINS = "requirements-dev.txt"
PEERS = "benchmarks/requirements.txt"
NODE_PEERS = "benchmarks/package.json"
UV = "uv==0.13.15"

# How each task gives pip the pins, and the module that it runs.
TASKS = {
    "demo": (["--constraint", PINS], ["perdure", "demo"]),
    # Most tests wait for a server or a process, so four run at a time even on two cores.
    "test": (["--requirement", PINS], ["pytest", "--numprocesses", "4"]),
    "bench": (["--requirement", PEERS], ["benchmarks"]),
    "docs": (["--requirement", PINS], ["mkdocs", "build"]),
}


def set_up(task):
    files = ["pyproject.toml", PINS, *([PEERS] if task == "bench" else [])]
    inputs = [os.fsencode(ROOT), UV.encode(), *((ROOT / name).read_bytes() for name in files)]
    fingerprint, stamp = hashlib.sha256(b"\0".join(inputs)).hexdigest(), VENV / f"{task}.installed"
    if not (PYTHON.exists() and PYTHON.with_name("pip" + PYTHON.suffix).exists()):
        print("Creating .venv", file=sys.stderr)
        step([sys.executable, "-m", "venv", "--clear", str(VENV)], "could not create .venv")
    if not stamp.exists() or stamp.read_text() != fingerprint:
        print("Installing perdure into .venv", file=sys.stderr)
        install = [str(PYTHON), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        if task == "test":
            install_pins_quickly(install)
        step([*install, "--editable", ".", *TASKS[task][0]], "could not install the dependencies")
        if task == "test":
            compile_for_tests()
        stamp.write_text(fingerprint)


def install_pins_quickly(install):
    """uv takes a few seconds where pip takes a minute. It ignores pip's settings, so pip installs what it could not."""
    step([*install, UV], "could not install uv")
    subprocess.call([PYTHON, "-m", "uv", "pip", "install", "--quiet", "--requirement", PINS], cwd=ROOT)


def compile_for_tests():
    """Each worker would otherwise compile all that the tests import. The run itself reports any error."""
    collect = [PYTHON, "-m", "pytest", "--collect-only"]
    subprocess.call(collect, cwd=ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def set_up_xstate():
    """Without npm the benchmarks still run, and say that XState is missing."""
    npm, manifest = shutil.which("npm"), ROOT / NODE_PEERS
    stamp = manifest.parent / "node_modules" / ".installed"
    if npm and not (stamp.exists() and stamp.read_bytes() == manifest.read_bytes()):
        print("Installing XState into benchmarks/node_modules", file=sys.stderr)
        install = [npm, "install", "--no-package-lock", "--no-audit", "--no-fund", "--loglevel=error"]
        step(install, "could not install XState", cwd=manifest.parent, stdout=sys.stderr)
        shutil.copyfile(manifest, stamp)


def step(command, failure, cwd=ROOT, stdout=None):
    if subprocess.call(command, cwd=cwd, stdout=stdout):
        sys.exit(f"Error: {failure}; the cause is above")


def main(task=None, *arguments):
    if task not in TASKS:
        print(__doc__, file=sys.stderr)
        return 0 if task in ("-h", "--help") else 2
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"Error: perdure needs Python 3.11 or newer, and this is {sys.version.split()[0]}")
    if task == "test":
        # The tests start hundreds of processes, and without bytecode each would compile all that it imports.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    set_up(task)
    if task == "bench":
        set_up_xstate()
    command = [str(PYTHON), "-m", *TASKS[task][1], *arguments]
    os.chdir(ROOT)
    if os.name != "nt":
        os.execv(PYTHON, command)  # so that Ctrl-C reaches one process, which cleans up after itself
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
