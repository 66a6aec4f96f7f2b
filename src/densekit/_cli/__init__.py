"""The command line. `main` declares it; the other modules are imported when a command runs."""
