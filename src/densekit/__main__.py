"""`python -m densekit`."""

from densekit._cli.main import main

main()
