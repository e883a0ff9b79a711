"""Chooses, by what it has measured, whether a model's waiting requests run alone, stacked or through a variant."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from cotile_proto.v1.model_pb2 import Record, Signature
from cotiled.drivers.base import Engine
from cotiled.tile.ops.variants import Variants
from cotiled.tile.scheduling.cost import Allowance, Gain
from cotiled.tile.scheduling.loop import clock

#: Past this many rows, a product is bound by arithmetic and not by reading its weights, so a variant cannot gain.
_MOST_ROWS = 128
#: The rows of a variant's requests differ by at most this factor, so that no short step waits for a long prefill.
_SPREAD = 8
#: Callers are told that they get no batching when so many chances in a row have come to nothing.
_MOST_DECLINED = 64
_MOST_GAINS = 1024


class Traits(NamedTuple):
    """What the choice needs to know of a request."""

    #: Requests with the same one can be stacked. None if this cannot be.
    stack: Hashable
    #: An estimate of the rows that it has in each product.
    rows: int
    #: The bytes of its inputs and outputs.
    size: int
    #: Its boolean scalars, which may choose a branch of the graph. None if no variant can take it.
    flags: tuple[bool, ...] | None


class Choice(NamedTuple):
    #: None for stacking.
    variant: Engine | None
    gain: Gain
    #: Whether the requests also run alone, to compare the results and the times.
    checked: bool


class _Kind(NamedTuple):
    """Batches are of one kind if their counts and rows are within a factor of 2, and their bytes of 8."""

    way: Hashable
    rows: int
    size: int


class Candidate(Protocol):
    share: float
    deadline: float

    @property
    def traits(self) -> Traits: ...

    def lead(self, choice: Choice) -> None:
        """Tells the first request of a batch how that is to run."""


C = TypeVar("C", bound=Candidate)


class Batcher:
    """A model's group in the scheduler. Batches change its state without the lock: a race costs one more check."""

    def __init__(self, record: Record, variants: Variants) -> None:
        self._record, self.variants = record, variants
        #: What a check has found against stacking.
        self.stacking_fault = ""
        #: The stacked batches of differing requests that have agreed with running alone.
        self.varied_checks = 0
        self._gains: dict[Hashable, Gain] = {}
        self._allowance = Allowance()
        self._declined, self._has_gained = 0, False
        #: Whether the last chance came to nothing for want of room in a batch.
        self._too_large = False

    @property
    def stacking_obstacle(self) -> str:
        return self._record.signature.unmergeable or self.stacking_fault

    def may_batch(self, *, stackable: bool) -> bool:
        return not self.variants.obstacle or (stackable and not self.stacking_obstacle)

    def note_too_large(self) -> None:
        """Counts a request that fills a batch by itself."""
        self._declined, self._too_large = self._declined + 1, True

    def obstacle(self) -> str:
        """Why the model's requests get no batching; empty if they do, or yet may."""
        stacking, selective = self.stacking_obstacle, self.variants.obstacle
        if self._record.signature.analysis == Signature.PENDING:
            return ""
        if not (stacking and selective):
            if self._has_gained or self._declined < _MOST_DECLINED:
                return ""
            if self._too_large:
                return "two requests' first axes add up to more than max_batch, the largest bucket or the bound"
            if self._gains:
                return "its batches were measured, and were no faster than their requests one by one"
        stacking, selective = stacking or "their shapes differ", selective or "they have too many rows to gain by it"
        return f"requests cannot be stacked ({stacking}) or batched selectively ({selective})"

    def choose(self, candidates: list[C], most: int, contended: bool) -> Mapping[C, float]:
        """The first candidate and those worth running with it, each with the portion of the time that it pays."""
        if most < 2 or len(candidates) < 2:
            return {candidates[0]: 1.0}
        best: tuple[list[C], Choice] | None = None
        for members, variant in self._possible(candidates, most, contended):
            gain = self._gain(kind := _kind(members, variant, contended))
            if any(0 < member.deadline < clock() + 2 * gain.seconds for member in members):
                continue  # Alone it may still be in time, and can be stopped if it is not.
            affordable = gain.is_worthwhile or gain.is_half_measured or self._allowance.is_left(clock())
            if affordable and gain.offer(promising=not self._has_lost_with_fewer_rows(kind)):
                best = members, Choice(variant, gain, checked=True)
                break
            if gain.is_worthwhile and (not best or gain.ratio > best[1].gain.ratio):
                best = members, Choice(variant, gain, checked=False)
        if not best:
            self._declined += not self.variants.pending
            self._too_large = len(_fitting(candidates, 2)) < 2
            return {candidates[0]: 1.0}
        members, choice = best
        self._declined, self._has_gained = 0, self._has_gained or not choice.checked
        if not choice.checked:
            self._allowance.earn(choice.gain.seconds * (choice.gain.ratio - 1))
        members[0].lead(choice)
        # Half of the time is taken to go to reading the weights, which all need alike.
        rows = sum(member.traits.rows for member in members)
        return {member: (1 / len(members) + member.traits.rows / rows) / 2 for member in members}

    def learn(self, gain: Gain, together: float, alone: float) -> None:
        """Notes how many seconds a batch took, and its requests one by one."""
        gain.learn(alone / max(together, 1e-9))
        if not gain.is_worthwhile:
            self._allowance.spend(together)

    def _possible(self, candidates: list[C], most: int, contended: bool) -> Iterator[tuple[list[C], Engine | None]]:
        first = candidates[0].traits
        if first.stack is not None and not self.stacking_obstacle:
            stacked = _fitting([each for each in candidates if each.traits.stack == first.stack], most)
            if len(stacked) > 1:
                yield stacked, None
        if first.flags is not None and not self.variants.obstacle:
            members = _fitting(_similar(candidates), most)
            for size, variant in self.variants.usable(len(members), contended):
                yield members[:size], variant
                if self._gain(_kind(members[:size], variant, contended)).is_worthwhile:
                    break  # A smaller one would leave more requests to run alone.

    def _has_lost_with_fewer_rows(self, kind: _Kind) -> bool:
        """Gains fall as rows grow, and a measurement costs a second run, so such a kind is seldom worth one."""
        fewer = ((kind.way, rows, size) for rows in range(kind.rows) for size in (kind.size - 1, kind.size))
        return any(gain.is_loss for each in fewer if (gain := self._gains.get(each)))

    def _gain(self, kind: _Kind) -> Gain:
        if kind not in self._gains:
            if len(self._gains) >= _MOST_GAINS:
                del self._gains[next(iter(self._gains))]
            self._gains[kind] = Gain()
        return self._gains[kind]


def _kind(members: Sequence[Candidate], variant: Engine | None, contended: bool) -> _Kind:
    rows, size = sum(each.traits.rows for each in members), sum(each.traits.size for each in members)
    way = bool(variant), contended, members[0].traits.flags, len(members).bit_length()
    return _Kind(way, rows.bit_length(), size.bit_length() // 3)


def _fitting(candidates: list[C], most: int) -> list[C]:
    members, room = list[C](), 1 + 1e-9
    for each in candidates:
        if len(members) < most and each.share <= room:
            members.append(each)
            room -= each.share
    return members


def _similar(candidates: list[C]) -> list[C]:
    """The first candidate, and those that may share a variant's run with it."""
    first, members = candidates[0].traits, candidates[:1]
    fewest = most = total = first.rows
    for each in candidates[1:]:
        rows = each.traits.rows
        alike = each.traits.flags == first.flags and max(most, rows) <= _SPREAD * min(fewest, rows)
        if alike and total + rows <= _MOST_ROWS:
            members.append(each)
            fewest, most, total = min(fewest, rows), max(most, rows), total + rows
    return members
