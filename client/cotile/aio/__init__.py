"""The SDK for asyncio. It has the same names, arguments and errors; whatever waits is awaited.

async with cotile.aio.connect() as client:
    model = await client.load("model.onnx")
    outputs = await model.run({"x": x})

Cancelling a task cancels the request that it awaits.
"""

from cotile import _pickles
from cotile.aio._connect import Client, connect
from cotile.aio._objects import Buffer, Event, Model, Queue

__all__ = ["Buffer", "Client", "Event", "Model", "Queue", "connect"]

_pickles.publish(globals())
