"""Estimates of how long work takes."""


class Cost:
    """How long work of one kind takes, learned from its runs."""

    __slots__ = ("known", "seconds")

    def __init__(self, seconds: float = 0.01) -> None:
        self.seconds, self.known = seconds, False

    def learn(self, seconds: float) -> None:
        # Quick to fall and slow to rise: a first run, or one that lost its core, says little of the next.
        if seconds < self.seconds or not self.known:
            self.seconds, self.known = seconds, True
        else:
            self.seconds += (min(seconds, 4 * self.seconds) - self.seconds) / 4
