"""Print pip constraints that hold each dependency at the lowest version that pyproject.toml allows.

python scripts/lowest_versions.py > lowest.txt
"""

import re
import tomllib
from itertools import chain
from pathlib import Path


def lowest_versions(pyproject: Path) -> list[str]:
    """`ray[train]>=2.50` gives `ray==2.50`. A requirement with no floor, such as a test tool, is left free."""
    project = tomllib.loads(pyproject.read_text())["project"]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    floors = (re.match(r"([\w.-]+)[^;]*?>=\s*([\w.]+)", requirement) for requirement in requirements)
    return sorted({f"{floor[1]}=={floor[2]}" for floor in floors if floor})


if __name__ == "__main__":
    print(*lowest_versions(Path(__file__).parent.parent / "pyproject.toml"), sep="\n")
