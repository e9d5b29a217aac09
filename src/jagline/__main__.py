"""`python -m jagline`."""

import sys

from jagline.cli import main

sys.exit(main())
