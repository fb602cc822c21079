"""The members that a type reads from JSON, by which further ones are left out, sets sorted and forms typed."""

import re
from collections.abc import Iterable, Iterator, Mapping, MutableSet, Set
from contextlib import suppress
from functools import cached_property
from typing import Any

import msgspec

from tidings._base.codecs.declared import UNTYPED, Declared
from tidings._base.codecs.records import field_names, json_names

_read_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_FIRST_BYTE = re.compile(rb"\s*(.?)")
_OBJECT_START = re.compile(rb"\{")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_SETS = frozenset({set, frozenset, Set, MutableSet})
_BOOLEANS = {"true": True, "1": True, "on": True, "yes": True, "false": False, "0": False, "off": False, "no": False}


class JsonMembers:
    """What a type declares at one place in its JSON. Of a union it has the members of all its types."""

    def __init__(self, place: Declared, known: list[tuple[Declared, "JsonMembers"]] | None = None) -> None:
        self._known = [] if known is None else known  # One for each type, or a recursive one would have no end.
        self._known.append((place, self))
        while roots := [cls for cls in place.classes if getattr(cls, "__pydantic_root_model__", False)]:
            place = place.field(roots[0], "root") if len(place.classes) == 1 else UNTYPED
        self._place = place
        self._records = [cls for cls in place.classes if json_names(cls) is not None or field_names(cls) is not None]
        self._has_items = any(_is_array(cls) for cls in place.classes)
        self._is_set = _SETS.issuperset(filter(_is_array, place.classes))
        self._takes_any_name = place.is_untyped or any(_takes_any_name(cls) for cls in place.classes)
        self._is_leaf = place.is_untyped or not (self._records or self._has_items or self._takes_any_name)
        self._items: dict[Declared, JsonMembers] = {}

    def trimmed(self, data: bytes | msgspec.Raw) -> bytes | None:
        """The JSON without members that the type lacks, and otherwise as it was written. None if it has no such."""
        if self._is_leaf or not (found := _FIRST_BYTE.match(data)):
            return None
        if found[1] == b"{":
            members = _read_object(data)
            kept = {name: (raw, inner) for name, raw in members.items() if (inner := self._member(name))}
            changed = {name: msgspec.Raw(less) for name, (raw, inner) in kept.items() if (less := inner.trimmed(raw))}
            if changed or len(kept) < len(members):
                return msgspec.json.encode({name: members[name] for name in kept} | changed)
        elif found[1] == b"[" and self._has_items and _OBJECT_START.search(data):
            items = _read_array(data)
            shorter = [self._item(index).trimmed(raw) for index, raw in enumerate(items)]
            if any(shorter):
                return msgspec.json.encode([msgspec.Raw(a) if a else b for a, b in zip(shorter, items, strict=True)])
        return None

    @cached_property
    def has_sets(self) -> bool:
        """Whether the type declares a set here, or further inside."""
        return not _SETS.isdisjoint(self._place.all_classes())

    def with_sorted_sets(self, data: bytes | msgspec.Raw) -> bytes:
        """The JSON with each set in one order. An array that might be anything else keeps its own."""
        data = bytes(data)
        if self._is_leaf or not self.has_sets:
            return data
        if data.startswith(b"{") and not (self._takes_any_name and self._place.is_union):
            members = _read_object(data)
            for name, raw in members.items():
                members[name] = msgspec.Raw((self._member(name) or _ANYTHING).with_sorted_sets(raw))
            return msgspec.json.encode(members)
        if data.startswith(b"[") and self._has_items:
            items = [self._item(index).with_sorted_sets(raw) for index, raw in enumerate(_read_array(data))]
            return b"[%b]" % b",".join(sorted(items) if self._is_set else items)
        return data

    def typed(self, value: Any) -> Any:
        """A form's text, or a list or dict of such, as the JSON value that this place takes. What cannot be stays."""
        classes = self._place.classes
        if isinstance(value, dict):
            if self._has_items and all(name.isdecimal() for name in value):  # From `tags[0]=a&tags[1]=b`.
                return self.typed(list(value.values()))
            return {name: (self._member(name) or _ANYTHING).typed(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self._item(index).typed(item) for index, item in enumerate(value)]
        if self._place.is_untyped or any(issubclass(cls, str | bytes) for cls in classes):
            return value
        if not value:
            return [] if self._has_items else None
        if not self._is_leaf and value[0] in "[{":
            with suppress(msgspec.DecodeError, RecursionError):
                return msgspec.json.decode(value, type=msgspec.Raw)
        if self._has_items:
            return self.typed([value])
        if bool in classes and value.lower() in _BOOLEANS:
            return _BOOLEANS[value.lower()]
        is_number = any(issubclass(cls, int | float) for cls in classes) and _NUMBER.fullmatch(value)
        return msgspec.Raw(value.encode()) if is_number else value

    def _at(self, place: Declared) -> "JsonMembers":
        return next((it for other, it in self._known if place.same_as(other)), None) or JsonMembers(place, self._known)

    def _member(self, name: str) -> "JsonMembers | None":
        return self._named.get(name) or self._unnamed

    def _item(self, index: int) -> "JsonMembers":
        if (place := self._place.item(index)) not in self._items:
            self._items[place] = self._at(place)
        return self._items[place]

    @cached_property
    def _named(self) -> dict[str, "JsonMembers"]:
        places: dict[str, list[Declared]] = {}
        for cls in self._records:
            for name, place in _members_of(cls, self._place):
                places.setdefault(name, []).append(place)
        return {name: self._at(Declared.any_of(found)) for name, found in places.items()}

    @cached_property
    def _unnamed(self) -> "JsonMembers | None":
        return self._at(self._place.entry(None)) if self._takes_any_name else None


def _members_of(cls: Any, place: Declared) -> Iterator[tuple[str, Declared]]:
    for field, name in (json_names(cls) or {name: name for name in field_names(cls) or ()}).items():
        inner = place.field(cls, field)
        yield name, inner
        if info := getattr(cls, "__pydantic_fields__", {}).get(field):
            yield field, inner
            for alias in getattr(info.validation_alias, "choices", [info.validation_alias]):
                if alias is not None:
                    yield (alias, inner) if isinstance(alias, str) else (alias.path[0], UNTYPED)
    if tag := getattr(getattr(cls, "__struct_config__", None), "tag_field", None):
        yield tag, UNTYPED


def _takes_any_name(cls: Any) -> bool:
    if config := getattr(cls, "model_config", None) or getattr(cls, "__pydantic_config__", None):
        return bool(config.get("extra") == "allow")
    return issubclass(cls, Mapping) and json_names(cls) is None


def _is_array(cls: Any) -> bool:
    return issubclass(cls, Iterable) and not issubclass(cls, str | bytes | bytearray | Mapping) and not field_names(cls)


_ANYTHING = JsonMembers(UNTYPED)
