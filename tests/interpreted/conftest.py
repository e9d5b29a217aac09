"""Triton chooses its interpreter when it is imported, so these tests have a process of their own: see the Makefile."""

import os

collect_ignore_glob = [] if os.environ.get("TRITON_INTERPRET") == "1" else ["test_*.py"]
