"""NumPy formulas, one file for each kind. `_native/math` holds their native twins."""
