"""The most that a data file may hold or claim. Each is checked before memory is taken for it."""

MOST_COLUMNS = 100_000
MOST_CLASSES = 10_000
MOST_CELLS = 2_000_000_000  # of a table that is held whole
MOST_LIBSVM_INDEX = 20_000_000
MOST_LINE_CHARACTERS = 16 << 20
MOST_JSON_CHARACTERS = 256 << 20  # of a file that is one list, which is parsed whole
MOST_BYTES = 64 << 30  # of an array, or of a compressed table once unpacked
MOST_SHEET_BYTES = 2 << 30  # of an xlsx file once unpacked

# Real tables shrink 5 to 100 times. A small file may unpack to `ANY_RATIO_BYTES` regardless.
MOST_RATIO = 500
ANY_RATIO_BYTES = 256 << 20


def check_columns(count: int, source: object) -> None:
    if count > MOST_COLUMNS:
        raise ValueError(f"{source} has {count:,} columns, and the limit is {MOST_COLUMNS:,}.")


def check_cells(rows: int, columns: int, source: object) -> None:
    if rows * columns > MOST_CELLS:
        raise ValueError(
            f"{source} has at least {rows:,} rows of {columns:,} columns, and the limit is "
            f"{MOST_CELLS:,} cells. Split it, or take a sample."
        )


def check_unpacked(unpacked: int, packed: int, source: object, most: int | None = None) -> None:
    limit = min(most or MOST_BYTES, max(ANY_RATIO_BYTES, MOST_RATIO * packed))
    if unpacked > limit:
        raise ValueError(
            f"{source} unpacks to more than {limit >> 20:,} MiB, which is the limit for a file of "
            f"its kind and size ({packed:,} bytes). If it is sound, save it as plain CSV."
        )
