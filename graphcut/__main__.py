"""`python -m graphcut`."""

from graphcut.cli import main

main()
