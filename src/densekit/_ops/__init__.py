"""What `densekit.ops` does on every device: its rules, NumPy, and the choice of a device."""
