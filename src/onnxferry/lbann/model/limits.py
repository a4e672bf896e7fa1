"""What a model file may hold. Each limit is far above real use, and is checked before the work that it bounds."""

MAX_FILE_BYTES = 2 * 1024**3
MAX_NESTING = 100
MAX_LAYERS = 2_000_000
MAX_RANK = 16
# LBANN itself counts a sample's entries in 32 bits.
MAX_SAMPLE_ENTRIES = 2**31 - 1
# Float32 holds every whole number below this one, and LBANN's indices are floats.
FLOAT_LIMIT = 2**24
# Index tables and masks are held in memory and written into the result.
MAX_TABLE_ENTRIES = 2**27


def why_no_table(entries: int) -> str | None:
    if entries > MAX_TABLE_ENTRIES:
        return f"it needs a table of {entries:,} entries, past the limit of {MAX_TABLE_ENTRIES:,}."
    return None
