"""Named models, as they are kept for the next start: names-v1/NAME.json."""

import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import json_format

from cotile_proto.ipc import descriptors
from cotile_proto.options import model_name
from cotile_proto.v1.service_pb2 import LoadRequest
from cotiled.logs import log
from cotiled.store.blob_dir import writing

FORMAT = 1


class NameFiles:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "names-v1"

    def save(self, device: str, request: LoadRequest) -> None:
        content = {"format": FORMAT, "device": device}
        content["load"] = json_format.MessageToDict(request, preserving_proto_field_name=True)
        draft = self._folder / f".{secrets.token_hex(8)}"
        with writing("list of named models"):
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("w") as file:
                    json.dump(content, file, indent=2)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._folder / f"{model_name(request.name)}.json")
            finally:
                draft.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        with writing("list of named models"):
            (self._folder / f"{model_name(name)}.json").unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        return os.path.exists(self._folder / f"{model_name(name)}.json")

    def digests(self) -> set[str]:
        """The files that the names need at the next start."""
        sources = [request.source for _, request in self.read()]
        return {blob.digest for source in sources for blob in (source.main, *source.files.values())}

    def read(self) -> Iterator[tuple[str, LoadRequest]]:
        """Each name's device and request. A file that cannot be read is left as it is."""
        for path in sorted(self._folder.glob("*.json")):
            try:
                content = json.loads(path.read_bytes())
                if content["format"] != FORMAT:
                    raise ValueError(f"its format is {content['format']}; a newer cotile wrote it")
                yield content["device"], json_format.ParseDict(content["load"], LoadRequest(), True)
            except (OSError, ValueError, KeyError, TypeError, json_format.ParseError) as error:
                if isinstance(error, OSError):
                    descriptors.raise_if_exhausted(error)
                log.error("a named model's file cannot be read", file=path.name, error=str(error))
