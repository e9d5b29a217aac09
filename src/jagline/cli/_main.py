"""The command tree, and what becomes of errors. Each command imports what it needs, so that help is quick."""

import atexit
import gc
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

from cyclopts import App, CycloptsError, Parameter

from jagline import JaglineError, WorkerError, __version__
from jagline.cli import _demo, _export, _housekeeping, _report, _scoring, _training
from jagline.cli._config import with_config_file
from jagline.pipeline._config import option_name
from jagline.pipeline._recipe import find_recipe, recipe_names
from jagline.util._errors import printable
from jagline.util._files import guarding_inputs
from jagline.util._machine import reuse_freed_memory
from jagline.util._messages import one_command

_BAD_INPUT, _FAILED, _INTERRUPTED = 2, 1, 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `jagline` command with these arguments, by default the process's, and return its exit status."""
    reuse_freed_memory()
    if arguments is None:
        _collect_less_garbage()
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # torch's advice, which only Python code can take
    tokens = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if tokens and tokens[0] in _training.RECIPE_COMMANDS:
            tokens = with_config_file(tokens)
        if _names_a_class(tokens):  # so that it is found in the current folder; installed modules come first
            sys.path.append(str(Path.cwd()))
        with guarding_inputs(), one_command():
            return _app(tokens)(tokens, exit_on_error=False, print_error=False) or 0
    except (JaglineError, CycloptsError) as error:
        print(f"jagline: error: {printable(str(error))}", file=sys.stderr)
        return _FAILED if isinstance(error, WorkerError) else _BAD_INPUT
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # the reader, such as `head`, has all it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _FAILED


def _collect_less_garbage() -> None:
    """Full collections walk all of torch's objects, which costs a short command two seconds in imports and at exit."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)


def _names_a_class(tokens: list[str]) -> bool:
    return re.search(r"(^| )--model[ =][\w.]+:", " ".join(tokens)) is not None


def _app(tokens: list[str]) -> App:
    app = App(
        name="jagline",
        help="Train PyTorch models on ragged data, with the same result on any number of workers.",
        help_format="plaintext",
        version=__version__,
        default_parameter=Parameter(negative=(), consume_multiple=True),
        result_action="return_value",
    )
    app.command(_demo.demo, sort_key=0)
    for order, (name, (summary, command_for)) in enumerate(_training.RECIPE_COMMANDS.items(), 1):
        app.command(group := App(name=name, help=summary, sort_key=order))
        if tokens[:1] == [name]:
            named = [token for token in tokens[1:2] if not token.startswith("-")]
            given = {option_name(token.partition("=")[0]) for token in tokens if token.startswith("--")}
            for recipe_name in named or recipe_names():
                recipe = find_recipe(recipe_name)
                group.command(command_for(recipe_name, recipe, given), name=recipe_name, help=recipe.summary)
    scoring = _scoring.options_for(tokens)
    app.command(_scoring.eval_command(scoring), name="eval", sort_key=1.1)
    app.command(_scoring.predict_command(scoring), name="predict", sort_key=1.2)
    app.command(_export.export, sort_key=1.3)
    app.command(_report.report, sort_key=1.4)
    app.command(_housekeeping.inspect, sort_key=10)
    app.command(cache := App(name="cache", help="List or clear the cache of packed input and downloads.", sort_key=11))
    cache.command(_housekeeping.list_cache, name="list")
    cache.command(_housekeeping.clear_cache, name="clear")
    return app
