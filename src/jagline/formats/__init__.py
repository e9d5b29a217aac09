"""Users' files as Arrow columns: the one way in which every recipe reads its input.

    bad_rows = BadRows(skip=False)
    for file in input_files(["clicks/*.csv.gz"]):
        for chunk in read_table(file, bad_rows=bad_rows):
            clicked = chunk.labels(chunk.require("click", "label"))

Nothing here imports torch. The names are listed in `__init__.pyi`, and load on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
