"""The tasks that a tile executes: runs, launches and transfers."""
