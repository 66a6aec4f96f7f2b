"""Searches and cross-validation, whose fits are trained together."""
