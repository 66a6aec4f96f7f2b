"""The native CPU engine: `_native/cpu`, driven from Python."""
