"""What `verbose` prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from densekit._models.search.candidates import Setting


@dataclass(frozen=True)
class Progress:
    verbose: int
    settings: Sequence[Setting]
    folds: int

    def began(self, together: int) -> None:
        if self.verbose > 0:
            count = len(self.settings)
            print(
                f"{count * self.folds} fits ({count} candidate{'s' * (count != 1)} on "
                f"{self.folds} fold{'s' * (self.folds != 1)}), {together} of them trained together"
            )

    def ended(self, candidate: int, fold: int, record: dict[str, Any]) -> None:
        if self.verbose < 2:
            return
        fields = [f"{name}={value}" for name, value in sorted(self.settings[candidate].items())]
        if record["fit_error"] is not None:
            fields.append("failed")
        elif self.verbose > 2:
            for side in ("train", "test"):
                scores = record.get(f"{side}_scores", {})
                named = scores if isinstance(scores, dict) else {"score": scores}
                fields += [f"{side}_{name}={value:.3f}" for name, value in named.items()]
        fields.append(f"{record['fit_time'] + record['score_time']:.3f} s")
        place = f"candidate {candidate + 1}/{len(self.settings)}, fold {fold + 1}/{self.folds}"
        print(f"[{place}] {', '.join(fields)}")
