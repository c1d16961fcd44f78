"""The wheel, as pip builds it for a user. pip fetches the build backend, so this needs its index or cache."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src"
DATA = {
    "py.typed",
    "analysis/chart.schema.json",
    "demo/order.yaml",
    "hosts/rivet/actor.mjs",
    "web/inspector/static/inspector.css",
    "web/inspector/templates/base.html",
}


def source_files():
    names = (path.relative_to(SOURCE) for path in SOURCE.rglob("*") if path.is_file())
    return {name.as_posix() for name in names if "__pycache__" not in name.parts and not name.name.startswith(".")}


def test_the_wheel_has_every_file_of_the_package_and_its_entry_points(tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", tmp_path, ROOT], check=True)
    [built] = tmp_path.glob("perdure-*-py3-none-any.whl")
    with ZipFile(built) as wheel:
        about = {Path(name).name: wheel.read(name).decode() for name in wheel.namelist() if ".dist-info/" in name}
        files = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert files == source_files()
    assert files > {f"perdure/{name}" for name in DATA}
    assert "perdure = perdure.cli:main" in about["entry_points.txt"]
    assert "[pytest11]\npytest_perdure = pytest_perdure\n" in about["entry_points.txt"]
    assert "pytest_perdure/__init__.py" in files
    assert "LICENSE" in about


def test_each_extra_that_an_error_tells_of_exists():
    code = "".join(path.read_text("utf-8") for path in SOURCE.rglob("*.py"))
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert set(re.findall(r'with extra\("(\w+)"\)', code)) == set(declared)
