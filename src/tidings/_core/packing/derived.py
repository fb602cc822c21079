"""DerivedCipher: the encryption of what a feature makes of erasable events, so that it is erased with them."""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from msgspec import msgpack
from msgspec.structs import replace

from tidings._base.errors import FormatError
from tidings._base.model.log import Record
from tidings._base.model.packing import DataKeyName, Derived, Packed, is_packed, stored_form
from tidings._core.packing.data_keys import DataKeys, decrypt, encrypt

D = TypeVar("D", bound=Derived)


def data_keys_of(topic: str, record: Record) -> tuple[DataKeyName, ...]:
    """The one that encrypted the event, or none."""
    with suppress(FormatError):
        if is_packed(value := stored_form(record).value) and (id := Packed.decode(value).key_id):
            return ((topic, id),)
    return ()


class DerivedCipher:
    """A value's secret is made from all of its data keys, so erasing any one of them erases it.

    The plain methods go by this process's copy of the keys. Call `learn` first, or an unknown key counts as erased.
    """

    keys_of = staticmethod(data_keys_of)

    def __init__(self, keys: DataKeys) -> None:
        self._keys = keys

    @property
    def version(self) -> object:
        """It changes with each erasure."""
        return self._keys.index.version

    async def learn(self, names: Iterable[DataKeyName] = ()) -> None:
        """Wait until the copy has these data keys, and every erasure that has returned. Raises EngineError."""
        await self._keys.keep_current()
        index = self._keys.index
        if any(index.by_id(*name) is None and not index.is_erased(name[1]) for name in names):
            await self._keys.refresh()

    async def erased_ids(self, topic: str, key: bytes) -> list[str]:
        """Those of the data keys that the key has had."""
        await self._keys.refresh()
        return self._keys.index.erased_ids(topic, key)

    def is_erased(self, value: Derived) -> bool:
        return bool(value.data_keys) and self._secret(value.data_keys) is None

    def hide(self, value: D) -> D:
        """The value as it is to be stored."""
        return _hidden(self._secret(value.data_keys), value) if value.data_keys else value

    def hider(self, data_keys: Iterable[DataKeyName]) -> Callable[[D], D]:
        """`hide` for values with these data keys, of which there is one at least. It can be called on any thread."""
        return partial(_hidden, self._secret(data_keys))

    def reveal(self, stored: D) -> D:
        """The value that was hidden. One that has been erased stays without its data."""
        if not stored.encrypted:
            return stored
        if (secret := self._secret(stored.data_keys)) is None:
            return replace(stored, encrypted=b"")
        if (data := decrypt(secret, stored.encrypted)) is None:
            raise FormatError("a stored value is damaged: its data keys do not decrypt it")
        return msgpack.decode(data, type=type(stored))

    def _secret(self, data_keys: Iterable[DataKeyName]) -> bytes | None:
        index, secret = self._keys.index, hashlib.blake2b(digest_size=32, person=b"tidings derived")
        for topic, id in data_keys:
            if index.is_erased(id) or (key := index.by_id(topic, id)) is None or key.is_overwritten:
                return None
            secret.update(key.secret)
        return secret.digest()


def _hidden(secret: bytes | None, value: D) -> D:
    return replace(value.without_data(), encrypted=encrypt(secret, msgpack.encode(value)) if secret else b"")
