"""The NumPy engine: a plain reading of each primitive, against which the others are tested."""
