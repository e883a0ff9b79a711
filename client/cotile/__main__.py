"""`python -m cotile` is the `cotile` command."""

from cotile._cli import main

main()
