"""`make bench`: cotile against its own targets. Each module yields the figures of one topic."""
