"""Readers and model files. This package knows arrays and metadata, never models."""
