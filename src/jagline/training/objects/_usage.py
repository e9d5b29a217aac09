"""What the user's code does with names, as far as its bytecode shows. That tells state and settings from the rest."""

import dis
import re
from collections.abc import Iterator
from types import CodeType

_CALLED_BY_NAME = ("forward", "__call__", "__getitem__", "__getitems__", "__len__", "__getattr__", "collate", "step")
_GROWING = ("append", "extend", "add")
_OF_A_WHOLE_DICT = ("items", "values", "keys", "copy", "update", "pop", "setdefault")
_LOAD = re.compile("LOAD_(ATTR|DEREF|GLOBAL|METHOD|FAST)")
_INSTALLS = re.compile(r"register_\w*hook|add_module")


class Usage:
    """Names are not told apart by their owner, so a name that is used anywhere counts as used everywhere.

    Attributes:
        mentioned: The names and strings in the code.
        is_dynamic: Whether some code finds attributes by computed names, so that any may be read.
    """

    def __init__(self) -> None:
        self.mentioned = {*_CALLED_BY_NAME, "validating", "training"}
        self.is_dynamic = False
        self._used_whole: set[str] = set()
        self._grown, self._read = set[str](), set[str]()
        self._installers, self._flags = set[str](), list[tuple[set[str], set[str]]]()

    def add(self, function: CodeType) -> None:
        for code in codes_in(function):
            self.mentioned.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
            self.is_dynamic |= not {"vars", "__dict__", "asdict"}.isdisjoint(code.co_names)
            steps = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
            for place, step in enumerate(steps[:-1]):
                if _LOAD.fullmatch(step.opname):
                    self._note_load(step.argval, steps[place - 1], steps[place + 1 : place + 6])
            if any(map(_INSTALLS.fullmatch, code.co_names)):
                self._installers.add(code.co_name)
            raised = (steps[place + 1 : place + 3] for place, step in enumerate(steps) if step.argval is True)
            stored = {step.argval for after in raised for step in after if step.opname.startswith("STORE_")}
            self._flags.append((stored, {code.co_name, *code.co_names}))

    def _note_load(self, name: str, before: dis.Instruction, after: list[dis.Instruction]) -> None:
        is_added_to = before.opname == "COPY" or after[:2][-1].argrepr == "+="  # `x.count += ...`, or `count += 1`
        (self._grown if is_added_to or after[0].argval in _GROWING else self._read).add(name)
        is_text = [step.opname == "LOAD_CONST" and isinstance(step.argval, str) for step in after]
        if after[0].argval == "get":
            is_one_key = any(is_text[1:2])
        else:
            is_attribute = after[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and after[0].argval not in _OF_A_WHOLE_DICT
            is_one_key = is_attribute or (is_text[0] and after[:2][-1].opname in ("BINARY_SUBSCR", "BINARY_OP"))
        if not is_one_key:
            self._used_whole.add(name)
        if name == "getattr":
            self.is_dynamic |= not any(is_text) or any(step.opname.startswith("FORMAT_") for step in after)

    def is_only_grown(self, name: str) -> bool:
        """Whether code appends or adds to it, and never reads it."""
        return name in self._grown and name not in self._read

    def is_only_looked_into(self, name: str) -> bool:
        """Whether code uses it only to look up constant keys or attributes."""
        return name in self._read and name not in self._used_whole

    def installation_flags(self) -> set[str]:
        """The names that are set to True where hooks or modules are installed, so that this is done only once."""
        return {name for stored, names in self._flags if not self._installers.isdisjoint(names) for name in stored}


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def globals_of(code: CodeType) -> tuple[set[str], list[str]]:
    """The globals that the code uses, and the modules that it imports."""
    steps = [step for inner in codes_in(code) for step in dis.get_instructions(inner)]
    names = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")}
    return names, [step.argval for step in steps if step.opname == "IMPORT_NAME"]
