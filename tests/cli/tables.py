"""A table of customers, and helpers for the tests that run commands on it."""

import csv
import io

import numpy as np
import pandas as pd

QUICK = "--epochs 3 --models 2 --hidden 16"
#: Enough to learn the customers' rule.
THOROUGH = "--epochs 15 --models 2 --hidden 32 --lr 0.01 --batch-size 32"


def customers(rows=400, seed=0):
    """`churn` follows from `spend` and `plan` alone."""
    random = np.random.default_rng(seed)
    spend, plan = random.uniform(0, 100, rows).round(2), random.choice(["basic", "gold"], rows)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 300, rows), "D")
    return pd.DataFrame(
        {
            "id": np.arange(rows),
            "spend": spend,
            "plan": plan,
            "churn": np.where(spend + 30 * (plan == "gold") > 75, "yes", "no"),
            "joined": days.strftime("%Y-%m-%d"),
            "noise": random.normal(size=rows).round(2),
        }
    )


def write(frame, name, **options):
    frame.to_csv(name, index=False, **options)


def cells(text):
    return list(csv.reader(io.StringIO(text)))
