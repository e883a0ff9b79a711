"""Which variants of a model the worker asks the front to compile, and when."""

from pathlib import Path

from cotile_proto.errors import CompileError
from cotile_proto.v1.model_pb2 import Record
from cotiled.config.settings import LiveSettings, Settings
from cotiled.tile.ops.model import ModelInstance


def test_a_client_has_two_compiles_on_their_way_and_none_is_made_for_a_run_that_has_ended():
    asked, answered = [], []

    def tell_front(response):
        asked.append(response.wanted.shapes["x"].dims[0])

    def variant(size):
        return model.variant({"x": (size,)})

    def want(size, client):
        model.want(variant(size), resume := lambda _: answered.append(size), client)
        return resume

    settings = LiveSettings(Settings(compile_jobs=2))
    model = ModelInstance(1, Path(), Record(kind=Record.PER_SHAPE), None, settings, tell_front, print)
    resumes = {size: want(size, client=1) for size in range(1, 7)}
    want(6, client=2)
    assert asked == [1, 2, 6]
    for size in (1, 3, 4):
        model.withdraw(variant(size), resumes[size])
    for size in (1, 2, 5, 6):
        model.receive(variant(size), CompileError("no"))
    assert (asked, answered) == ([1, 2, 6, 5], [2, 5, 6, 6])
