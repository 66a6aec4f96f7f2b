"""`densekit export`."""

from pathlib import Path

from densekit._cli.writing import check_output, say
from densekit._models.export.entry import EXPORTABLE, refusal, to_onnx
from densekit._models.persistence import load


def export(path: Path, output: Path, *, mask: bool, dtype: str) -> None:
    model = load(path, device="cpu")
    if not isinstance(model, EXPORTABLE):
        raise ValueError(refusal(model))
    check_output(output, path)
    to_onnx(model, output, mask=mask, dtype=dtype)
    say(f"Wrote {output}")
