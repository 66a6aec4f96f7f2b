"""Reads tables as people save them.

`reading` is the way in. It asks `formats` what a file is, and that format's module for a `Source`
of raw pieces. A `Survey` of all the pieces decides each column's kind, and then converts them.
"""
