"""The plugin that skips tests must not hide a failure."""

import subprocess
import sys
from pathlib import Path

import pytest

FILES = {
    "test_whole.py": "import not_installed\ndef test_a(): pass",
    "test_parts.py": """
import pytest
from glassgpt.errors import require

@pytest.fixture
def thing():
    import not_installed

def test_a_fixture(thing): pass
def test_an_import(): import not_installed.part
def test_an_extra(): require("not_installed", "extra", "this")
def test_a_mistake(): import glassgpt.not_a_module
def test_another_mistake(): from json import nothing
""",
}


@pytest.mark.parametrize(
    ("flags", "expected"), [([], "2 failed, 4 skipped"), (["--all-packages"], "4 failed, 2 errors")]
)
def test_only_a_missing_package_skips(flags, expected, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    plugin = ["-o", f"pythonpath='{Path(__file__).parent.as_posix()}'", "-p", "skips", "--disable-plugin-autoload"]
    command = [sys.executable, "-m", "pytest", *plugin, "--continue-on-collection-errors", "--tb=no", *flags]
    assert f" {expected} in " in subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
