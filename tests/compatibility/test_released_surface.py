"""No public name, argument or flag of a release goes away, unless the changelog gives the upgrade step.

To add a new release's: PYTHONPATH=scripts python tests/compatibility/test_released_surface.py
"""

import sys
from dataclasses import fields, is_dataclass
from pathlib import Path

import reference

RELEASED = Path(__file__).with_name("released_surface.txt")


def surface():
    for module in reference.MODULES:
        for name, value in reference.public_objects(module):
            yield f"{module}.{name}"
            if is_dataclass(value):
                yield from (f"{module}.{name}.{field.name}" for field in fields(value) if field.name[0] != "_")
            for place, parameter in enumerate(reference.parameters(value) or ()):
                position = "" if parameter.kind == parameter.KEYWORD_ONLY else f"{place}: "
                yield f"{module}.{name}({position}{parameter.name})"
    for title, kinds in reference.option_groups().items():
        for kind, listed in kinds:
            for field in reference.own_fields(kind, listed):
                yield f"{title}{' scoring' * bool(listed)} {reference.flag(field.name)}"


def test_all_that_was_released_is_still_there():
    released = set(RELEASED.read_text().splitlines())
    assert "jagline.fit(0: model)" in released
    assert released - set(surface()) == set()


if __name__ == "__main__":
    earlier = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("".join(f"{line}\n" for line in sorted({*earlier, *surface()})))
    print(f"wrote {RELEASED}", file=sys.stderr)
