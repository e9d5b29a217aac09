"""What input is refused as too large. docs/input-files.md states the same numbers."""

MAX_LINE_BYTES = 16 << 20
MAX_ROW_ENTRIES = 100_000
MAX_COLUMNS = 10_000
MAX_NESTING = 32
MAX_WHOLE_TEXT_BYTES = 1 << 30
MAX_DISTINCT_KEYS = 100_000_000

MAX_UNPACK_RATIO = 500
ALWAYS_UNPACKED_BYTES = 256 << 20


def unpacked_limit(packed_bytes: int) -> int:
    return max(ALWAYS_UNPACKED_BYTES, MAX_UNPACK_RATIO * packed_bytes)
