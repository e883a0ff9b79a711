"""A server that answers each line of JSON inputs with a line of JSON outputs. One thread serves all connections.

python examples/asyncio_server.py model.onnx /tmp/model.sock
echo '{"x": [1, 2]}' | nc -NU /tmp/model.sock
"""

import asyncio
import json
import sys
from contextlib import closing, suppress

import cotile.aio


async def main(path: str, socket: str) -> None:
    async with cotile.aio.connect() as client:
        model = await client.load(path)

        async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with closing(writer), suppress(ConnectionError):
                async for line in reader:
                    try:
                        outputs = await model.run(json.loads(line), timeout=30)
                        answer = {name: value.tolist() for name, value in outputs.items()}
                    except (ValueError, cotile.Error) as error:
                        answer = {"error": str(error)}
                    writer.write(json.dumps(answer).encode() + b"\n")
                    await writer.drain()

        async with await asyncio.start_unix_server(serve, socket) as server:
            print(f"serving on {socket}", flush=True)
            await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
