"""Estimates of how long work takes."""

import math
import statistics
from collections import deque

#: A smaller gain would not pay for the wait of a batch's first requests for its last.
_LEAST_GAIN = 1.04
#: A gain is measured three times, or five if those disagree.
_FEWEST_SAMPLES, _MOST_SAMPLES = 3, 5
#: It is measured again after this many chances to batch, and then ever more rarely: at most this many apart.
_RECHECKS = (256, 4096)
#: Measuring batches that turn out to gain nothing may take this share of one core, saved up to so many seconds.
_WASTE_SHARE, _MOST_SAVED = 0.01, 0.25
#: It may also take this share of the time that batches have gained, saved up to so many.
_GAIN_SHARE, _MOST_EARNED = 0.1, 5.0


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


class Allowance:
    """Bounds the time that goes into measuring batches in vain. A measured batch runs its requests twice."""

    def __init__(self) -> None:
        self._seconds, self._counted = _MOST_SAVED, math.inf

    def is_left(self, now: float) -> bool:
        self._add(max(now - self._counted, 0) * _WASTE_SHARE, _MOST_SAVED)
        self._counted = now
        return self._seconds > 0

    def earn(self, gained: float) -> None:
        self._add(gained * _GAIN_SHARE, _MOST_EARNED)

    def spend(self, seconds: float) -> None:
        self._seconds -= seconds

    def _add(self, seconds: float, most: float) -> None:
        self._seconds = max(self._seconds, min(self._seconds + seconds, most))


class Gain:
    """How many times faster batches of one kind are than their requests one by one, from runs that did both."""

    __slots__ = ("_next_check", "_offers", "_samples", "ratio", "seconds")

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=_MOST_SAMPLES)
        self._offers, self._next_check = 0, _RECHECKS[0]
        self.ratio = 0.0
        #: How long the last such batch took.
        self.seconds = 0.0

    @property
    def is_worthwhile(self) -> bool:
        return self.ratio > _LEAST_GAIN

    @property
    def is_half_measured(self) -> bool:
        return 0 < len(self._samples) < _FEWEST_SAMPLES

    @property
    def is_loss(self) -> bool:
        return len(self._samples) >= _FEWEST_SAMPLES and not self.is_worthwhile

    def offer(self, *, promising: bool) -> bool:
        """Counts a chance to run such a batch, and says whether it is time to measure one."""
        self._offers += 1
        if self._offers >= self._next_check:
            self._next_check += min(3 * self._next_check, _RECHECKS[1])
            return True
        samples = list(self._samples)
        if not promising and not self.is_worthwhile:
            return False
        in_doubt = len({sample > _LEAST_GAIN for sample in samples[-_FEWEST_SAMPLES:]}) > 1
        return len(samples) < (_MOST_SAMPLES if in_doubt else _FEWEST_SAMPLES)

    def learn(self, ratio: float) -> None:
        self._samples.append(ratio)
        self.ratio = statistics.median(list(self._samples))
