"""The daemon's reports as plain data."""

from typing import Any

from google.protobuf.message import Message


def plain(message: Message) -> dict[str, Any]:
    """Converts a message to a dict. Unlike protobuf's JSON, it has every field, and 64-bit numbers stay numbers."""
    result: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            value = dict(value)
        elif field.is_repeated:
            value = [plain(item) if field.message_type else item for item in value]
        elif field.message_type:
            value = plain(value)
        elif field.enum_type:
            known = field.enum_type.values_by_number.get(value)
            value = known.name.lower() if known else value
        elif field.has_presence and not message.HasField(field.name):
            value = None
        result[field.name] = value
    return result
