"""A WSGI app whose workers all use one loaded model.

MODEL=model.onnx gunicorn --preload --workers 4 --bind 127.0.0.1:8000 examples.gunicorn_app:app
curl -d '{"x": [1, 2]}' 127.0.0.1:8000
"""

import json
import os
from wsgiref.types import StartResponse, WSGIEnvironment

import cotile

# With --preload this runs once, before the fork. Each worker reconnects by itself at its first request.
session = cotile.InferenceSession(os.environ["MODEL"])


def app(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    try:
        inputs = json.loads(environ["wsgi.input"].read())
        outputs = zip(session.get_outputs(), session.run(None, inputs), strict=True)
        status, answer = "200 OK", {output.name: value.tolist() for output, value in outputs}
    except (ValueError, cotile.RunFailed) as error:
        status, answer = "400 Bad Request", {"error": str(error)}
    start_response(status, [("Content-Type", "application/json"), ("X-Worker", str(os.getpid()))])
    return [json.dumps(answer).encode()]
