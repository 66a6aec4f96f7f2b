import numpy as np
import pandas as pd

QUICK = {"hidden_layer_sizes": (16,), "n_models": 2, "max_iter": 4, "random_state": 0}


def shop(rows=400, seed=0):
    """A table with a column of each kind, and a number that follows from three of them."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "customerID": rng.permutation(rows) + 1000,
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(18, 90, rows)),
            "income": rng.lognormal(10, 1, rows),
            "town": rng.choice(["Oslo", "Lima", "Pune", None], rows),
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
            "remark": [f"called about order number {i}" for i in range(rows)],
            "code": [f"{i * 7919:x}" for i in range(rows)],
            "planet": "Earth",
        }
    )
    weekend = frame.joined.dt.day_of_week >= 5
    return frame, 1.0 * (frame.town == "Lima") + 2.0 * weekend + 4.0 * frame.age.isna()
