"""A form of an event that does not depend on the order of its sets, which differs from one process to the next."""

from collections.abc import Callable
from typing import Any

from tidings._base.codecs.base import Codec
from tidings._base.codecs.custom import CustomCodec
from tidings._base.codecs.declared import Declared
from tidings._base.codecs.json import JsonCodec
from tidings._base.codecs.json_members import JsonMembers


def set_sorter(event_type: Any, codec: Codec[Any]) -> Callable[[Any, bytes], bytes] | None:
    """A function from an event and its encoded data to that form. None if the type declares no set."""
    # A user's own codec may encrypt, and an id must not give away what it hides.
    if isinstance(codec, CustomCodec) or not (members := JsonMembers(Declared([event_type]))).has_sets:
        return None
    as_json = None if isinstance(codec, JsonCodec) else JsonCodec[Any](event_type)

    def sort(event: Any, data: bytes) -> bytes:
        try:
            return members.with_sorted_sets(as_json.encode(event) if as_json else data)
        except Exception:  # Avro may take events that JSON cannot hold.
            return data

    return sort
