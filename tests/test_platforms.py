import subprocess
import sys

from lowest_versions import lowest_versions


def test_windows_is_refused_in_words():
    done = subprocess.run([sys.executable, "-c", "import os; os.name = 'nt'; import jagline"], capture_output=True)
    assert b"ImportError: jagline does not support Windows" in done.stderr and b"WSL 2" in done.stderr


def test_the_lowest_versions_are_the_floors_of_every_extra(tmp_path):
    (tmp_path / "pyproject.toml").write_text("""
        [project]
        dependencies = ["numpy>=2.0"]
        optional-dependencies = {ray = ["ray[train]>=2.50"], dev = ["me[ray]", "pytest", "old; python_version>='3'"]}
    """)
    assert lowest_versions(tmp_path / "pyproject.toml") == ["numpy==2.0", "ray==2.50"]
