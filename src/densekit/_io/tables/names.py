"""Names columns, and finds the one that a user means."""

import difflib
import re
import unicodedata
from collections.abc import Sequence

_SHOWN = 20


def folded(name: str) -> str:
    """A name without its letter case and spaces."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def distinct(names: Sequence[str]) -> list[str]:
    """An empty name becomes its place from 0, and a repeated `a` becomes `a.1`, `a.2` and so on."""
    names = [unicodedata.normalize("NFC", name) for name in names]
    written, repeats, result = set(names), dict[str, int](), dict[str, None]()
    for place, given in enumerate(names):
        name = base = given or str(place)
        while name in result or (name != given and name in written):
            repeats[base] = repeats.get(base, 0) + 1
            name = f"{base}.{repeats[base]}"
        result[name] = None
    return list(result)


def find_column(names: Sequence[str], wanted: str | int, source: str = "The table") -> str:
    """That name; or the only one like it but for case and spaces; or the name at that index."""
    names, wanted = list(names), str(wanted)
    if wanted in names:
        return wanted
    alike = [name for name in names if folded(name) == folded(wanted)]
    if len(alike) == 1:
        return alike[0]
    if re.fullmatch(r"-?[0-9]{1,12}", wanted) and -len(names) <= int(wanted) < len(names):
        return names[int(wanted)]
    by_key = {folded(name): name for name in names}
    near = difflib.get_close_matches(folded(wanted), by_key, 5, 0.5)
    near += [key for key in by_key if folded(wanted) in key and key not in near][:5]
    if nearest := alike or [by_key[key] for key in near]:
        advice = f"The nearest names are {', '.join(map(repr, nearest))}"
    else:
        more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        advice = f"Its columns are {', '.join(map(repr, names[:_SHOWN]))}{more}"
    raise ValueError(
        f"{source} has no column {wanted!r}. {advice}. "
        f"Give a name, or an index from 0 to {len(names) - 1}."
    )
