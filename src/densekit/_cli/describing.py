"""`densekit info`."""

from pathlib import Path

import densekit
from densekit._engines import select
from densekit._engines.cpu import builds
from densekit._io.files import cache_directory


def machine() -> list[str]:
    no_native, no_gpu = builds.why_missing(), select.why_no_gpu()
    lines = [f"densekit {densekit.__version__}", "reference: NumPy"]
    lines.append(
        f"cpu: missing, so NumPy takes its place: {no_native}"
        if no_native
        else f"cpu: {builds.describe()}"
    )
    lines += [f"cuda: unavailable: {no_gpu}"] if no_gpu else select.describe_gpus()
    return [*lines, f"cache: {cache_directory()}"]


def model(path: Path) -> list[str]:
    from densekit._models.persistence import load  # slow to import

    fitted = load(path)
    lines = [type(fitted).__name__, *fitted._describe()]
    if not hasattr(fitted, "get_params"):
        return lines
    defaults = type(fitted)().get_params()
    changed = (f"{k}={v!r}" for k, v in fitted.get_params().items() if repr(v) != repr(defaults[k]))
    return [*lines, f"arguments: {', '.join(changed) or 'the defaults'}"]
