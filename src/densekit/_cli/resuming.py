"""`--checkpoint` and `--resume`, for the commands that train."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from densekit._cli.flags import flag_for
from densekit._cli.writing import say
from densekit._training.checkpoints import Checkpoint


@contextmanager
def keeping(flags: dict[str, Any], others: list[Any]) -> Iterator[None]:
    """`others` are the command's other arguments. Ctrl-C ends it with the status 130."""
    path = flags.get("checkpoint")
    if path is None and flags:
        raise ValueError(f"{flag_for(next(iter(flags)))} needs --checkpoint FILE.")
    checkpoint = None
    if path is not None:
        if any(isinstance(other, Path) and other.resolve() == path.resolve() for other in others):
            raise ValueError(f"The checkpoint needs a file of its own, but {path} has another use.")
        epochs, resume = flags.get("checkpoint_epochs"), "resume" in flags
        seconds = flags.get("checkpoint_seconds", None if epochs else 60)
        checkpoint = Checkpoint(path, resume=resume, seconds=seconds, epochs=epochs)
        if resume:
            say(f"Resuming from {path}" if path.exists() else f"There is no {path} to resume yet.")
    try:
        with checkpoint or nullcontext():
            yield
    except (KeyboardInterrupt, SystemExit) as stop:
        if checkpoint is None:
            say("Interrupted. Nothing was saved. --checkpoint FILE keeps a run's work.")
        elif checkpoint._is_saved and checkpoint._path.exists():
            say(f"Stopped. The work is in {path}: add --resume to go on.")
        else:
            left = "holds earlier work" if checkpoint._path.exists() else "was not written"
            say(f"Stopped before the work was saved. {path} {left}.")
        raise SystemExit(stop.code if isinstance(stop, SystemExit) else 130) from None
