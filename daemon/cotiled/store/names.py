"""Named models, as they are kept for the next start: names-v1/NAME.json."""

import json
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format

from cotile_proto.errors import InvalidArgument
from cotile_proto.ipc import descriptors
from cotile_proto.options import model_name
from cotile_proto.v1.service_pb2 import LoadRequest
from cotiled.store.blob_dir import writing

FORMAT = 1


class StoredModel(NamedTuple):
    device: str
    request: LoadRequest

    def to_json(self) -> dict[str, Any]:
        load = json_format.MessageToDict(self.request, preserving_proto_field_name=True)
        return {"device": self.device, "load": load}

    @classmethod
    def from_json(cls, content: dict[str, Any]) -> "StoredModel":
        return cls(content["device"], json_format.ParseDict(content["load"], LoadRequest(), True))


class StoredName(NamedTuple):
    """A file may lack `owner` and `previous`, and release 0.1 passes over both."""

    current: StoredModel
    #: The user who gave the name.
    owner: str = ""
    #: What `current` replaced.
    previous: StoredModel | None = None


class NameFiles:
    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir / "names-v1"

    def _path(self, name: str) -> Path:
        return self._folder / f"{model_name(name)}.json"

    def save(self, stored: StoredName) -> None:
        content = {"format": FORMAT, **stored.current.to_json(), "owner": stored.owner}
        if stored.previous:
            content["previous"] = stored.previous.to_json()
        draft = self._folder / f".{secrets.token_hex(8)}"
        with writing("list of named models"):
            self._folder.mkdir(parents=True, exist_ok=True)
            try:
                with draft.open("w") as file:
                    json.dump(content, file, indent=2)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(self._path(stored.current.request.name))
            finally:
                draft.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        with writing("list of named models"):
            self._path(name).unlink(missing_ok=True)

    def has(self, name: str) -> bool:
        return os.path.exists(self._path(name))

    def digests(self) -> set[str]:
        """The files that the names need at the next start, or for a rollback."""
        names = [stored for _, stored in self.read() if isinstance(stored, StoredName)]
        sources = [model.request.source for each in names for model in (each.current, each.previous) if model]
        return {blob.digest for source in sources for blob in (source.main, *source.files.values())}

    def read(self) -> Iterator[tuple[str, StoredName | str]]:
        """Each name with what its file holds, or with why that cannot be read. Such a file is left as it is."""
        for path in sorted(self._folder.glob("*.json")):
            try:
                model_name(path.stem)
            except InvalidArgument:  # It is not ours.
                continue
            try:
                stored = _parse(json.loads(path.read_bytes()))
                yield stored.current.request.name, stored
            except OSError as error:
                descriptors.raise_if_exhausted(error)
                yield path.stem, error.strerror or str(error)
            except (ValueError, KeyError, TypeError, json_format.ParseError) as error:
                yield path.stem, f"{type(error).__name__}: {error}"


def _parse(content: dict[str, Any]) -> StoredName:
    if content["format"] != FORMAT:
        raise ValueError(f"its format is {content['format']}; a newer cotile wrote it")
    previous = StoredModel.from_json(content["previous"]) if "previous" in content else None
    return StoredName(StoredModel.from_json(content), content.get("owner", ""), previous)
