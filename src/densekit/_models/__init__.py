"""The estimators, and the registry by which they are saved and loaded."""
