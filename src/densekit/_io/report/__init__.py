"""The report of a training: one HTML page that needs no script, and no other file."""
