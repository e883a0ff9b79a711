"""The choice among running alone, stacking and a variant, against made-up measurements."""

from dataclasses import dataclass

import pytest

from cotile_proto.errors import LimitExceeded, Unsupported
from cotile_proto.v1.model_pb2 import Blob, Record, Signature
from cotiled.drivers.base import Engine
from cotiled.tile.ops.batcher import Batcher, Traits
from cotiled.tile.ops.variants import Variants
from cotiled.tile.scheduling.cost import Allowance
from cotiled.tile.scheduling.loop import clock


class Variant(Engine):
    def prepare(self, inputs, outputs):
        raise NotImplementedError


@dataclass(eq=False)
class Request:
    rows: int = 1
    stack: object = None
    flags: tuple = ()
    deadline: float = 0.0
    share: float = 1 / 64
    choice: object = None

    @property
    def traits(self):
        return Traits(self.stack, self.rows, 1000, self.flags)

    def lead(self, choice):
        self.choice = choice


class Tile:
    """Supplies each variant after the decision that asked for it, and measures what `gain` says."""

    def __init__(self, gain=lambda way, rows: 2.0, supply=lambda size: Variant()):
        self.gain, self.supply, self.asked, self.checks = gain, supply, [], 0
        self.seconds = 0.001
        record = Record(kind=Record.OPTIMIZED_ONNX, files={"w": Blob(size=1 << 30)})
        record.signature.analysis = Signature.DONE
        self.batcher = Batcher(record, Variants(record, self.asked.append, compiled=False))

    def decide(self, requests, most=8):
        members = list(self.batcher.choose(requests, most, True))
        if self.batcher.variants.pending:
            self.batcher.variants.receive(self.asked[-1], self.supply(self.asked[-1].size))
        if len(members) == 1:
            return "alone", [0]
        way = "variant" if (choice := members[0].choice).variant else "stack"
        if choice.checked:
            self.checks += 1
            ratio = self.gain(way, sum(each.rows for each in members))
            self.batcher.learn(choice.gain, self.seconds, self.seconds * ratio)
            choice.gain.seconds = 1.0
        return way, list(map(requests.index, members))

    def settle(self, requests, most=8):
        return [self.decide(requests, most) for _ in range(20)][-1]


@pytest.mark.parametrize(
    ("stack", "variant", "chosen"), [(1.5, 1.2, "stack"), (1.2, 1.5, "variant"), (1.02, 0.9, "alone")]
)
def test_the_way_that_measured_fastest_is_chosen(stack, variant, chosen):
    tile = Tile(lambda way, _: stack if way == "stack" else variant)
    assert tile.settle([Request(stack="a") for _ in range(4)])[0] == chosen


def test_the_choice_follows_the_rows_at_hand_and_only_the_sizes_in_use_are_built():
    tile = Tile(lambda _, rows: 2 if rows < 32 else 0.95)
    assert tile.settle([Request(4) for _ in range(7)], most=5) == ("variant", [0, 1, 2, 3])
    assert tile.settle([Request(10) for _ in range(4)])[0] == "alone"
    checks = tile.checks
    assert (tile.settle([Request(30) for _ in range(4)])[0], tile.checks) == ("alone", checks), "more rows lose too"
    assert [each.size for each in tile.asked] == [4]


def test_steps_share_no_run_with_a_prefill_another_branch_or_a_near_time_out():
    tile, requests = Tile(), [Request(), Request(50), Request(flags=(True,)), Request(3)]
    assert tile.settle(requests) == ("variant", [0, 3])
    requests[3].deadline = clock() + 0.5
    assert tile.decide(requests)[0] == "alone"


def test_a_verdict_is_measured_again_but_rarely():
    tile, requests = Tile(lambda *_: 0.5), [Request(), Request()]
    assert [tile.decide(requests) for _ in range(100)][-1][0] == "alone"
    assert "no faster" in tile.batcher.obstacle()
    tile.gain = lambda *_: 2
    assert [tile.decide(requests) for _ in range(10_000)][-1][0] == "variant"
    assert (tile.checks < 12, tile.batcher.obstacle()) == (True, "")


@pytest.mark.parametrize(("ratio", "checks"), [(1.0, 3), (1.5, 3 * 6)])
def test_long_batches_are_measured_only_while_that_pays(ratio, checks):
    tile = Tile(lambda *_: ratio)
    tile.seconds = 10.0
    for rows in (3200, 1600, 800, 400, 200, 100):
        tile.settle([Request(rows, stack=rows), Request(rows, stack=rows)])
    assert tile.checks == checks


@pytest.mark.parametrize("fills_a_batch", [True, False])
def test_requests_of_which_no_two_fit_in_a_batch_are_told_so(fills_a_batch):
    tile = Tile()
    for _ in range(64):
        assert not tile.batcher.obstacle()
        if fills_a_batch:
            tile.batcher.note_too_large()
        else:
            tile.decide([Request(stack="a", share=0.6) for _ in range(4)])
    assert "more than max_batch" in tile.batcher.obstacle()


def test_what_batches_have_gained_pays_for_measuring_other_kinds():
    tile = Tile(lambda _, rows: 1.0 if rows == 400 else 2.0)
    tile.seconds = 0.5
    for rows in (1000, 1000, 200):
        tile.settle([Request(rows, stack=rows), Request(rows, stack=rows)])
    assert tile.settle([Request(70, stack=70), Request(70, stack=70)])[0] == "stack"


def test_the_allowance_for_vain_measurements_is_a_hundredth_of_the_time():
    allowance, spent = Allowance(), 0.0
    for now in range(1000):
        if allowance.is_left(now):
            allowance.spend(0.1)
            spent += 0.1
    assert 10 <= spent <= 10.4


def test_a_smaller_variant_stands_in_for_one_that_does_not_fit():
    tile = Tile(supply=lambda size: Variant() if size < 8 else LimitExceeded("too large"))
    assert tile.settle([Request() for _ in range(8)]) == ("variant", [0, 1, 2, 3])


def test_requests_that_never_suit_each_other_have_a_reason():
    tile = Tile(supply=lambda _: Unsupported("it has no product"))
    for _ in range(100):
        tile.decide([Request(stack="a"), Request(stack="b")])
    assert tile.batcher.obstacle().endswith("(their shapes differ) or batched selectively (it has no product)")
    assert len(tile.asked) == 1
