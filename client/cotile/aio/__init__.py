"""The SDK for asyncio. It has the same names, arguments and errors; whatever waits is awaited.

async with cotile.aio.connect() as client:
    model = await client.load("model.onnx")
    outputs = await model.run({"x": x})

Cancelling a task cancels the request that it awaits.
"""

from cotile.aio._client import Client, connect
from cotile.aio._handles import Buffer, Event, Queue
from cotile.aio._model import Model

__all__ = ["Buffer", "Client", "Event", "Model", "Queue", "connect"]
