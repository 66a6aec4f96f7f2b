"""The estimators' epoch loop and what steers it: schedules, row order, stopping; and L-BFGS."""
