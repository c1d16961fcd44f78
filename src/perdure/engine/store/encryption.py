"""Encrypting the columns that have users' data, with AES-GCM.

An encrypted text is `!`, the key's id, a colon, and the nonce and ciphertext in base64. It is bound to its table, its
row's key and its column, so it cannot be read anywhere else. Two things beside it stay readable, since SQL has to see
them: the first line of a `frame`, which is the state, and the names of an agenda's leases, which follow after spaces.
"""

import base64
import binascii
import hmac
import os
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from typing import Any

from perdure.chart.data import dumps
from perdure.engine.store.rows import FIRST_PLAN, Change, Row
from perdure.engine.store.schema import ALL_TABLES, JSON_COLUMNS
from perdure.errors import StoreError, UsageError, extra

ENCRYPTED = "!"
PLAIN = "none"
# By table, the columns that are encrypted, with their positions.
COLUMNS = {
    table: found
    for table, (columns, _) in ALL_TABLES.items()
    if table != "definitions" and (found := [each for each in enumerate(columns) if each[1] in JSON_COLUMNS])
}
_KEY_SIZE, _NONCE_SIZE = 32, 12
_UNWRITTEN = (None,) * (FIRST_PLAN - 1)

Values = tuple[Any, ...]
# Takes a stored text, its column, and what it is bound to.
_Change = Callable[[str, str, Values], str]


def checked_keys(given: Any) -> tuple[bytes | None, ...]:
    """No message shows a key, not even one that is unfit."""
    if isinstance(given, str | bytes | bytearray | Set) or not isinstance(given, Iterable):
        raise UsageError("encryption_keys must be a list of keys, even if there is only one")
    keys = tuple(_key(each, position) for position, each in enumerate(given, 1))
    if None in keys[1:] or keys == (None,):
        raise UsageError("among encryption_keys, None can only stand first, before the keys to read with")
    return keys


def _key(given: Any, position: int) -> bytes | None:
    if given is None or given == PLAIN:
        return None
    key, found = given, f"of the type {type(given).__name__}"
    if isinstance(given, str):
        found = f"text of {len(given.strip())} characters"
        with suppress(ValueError):
            key = base64.b64decode(given.strip().replace("-", "+").replace("_", "/"), validate=True)
    elif isinstance(given, bytes | bytearray):
        found = f"{len(given)} bytes"
    if not isinstance(key, bytes | bytearray) or len(key) != _KEY_SIZE:
        forms = f"{_KEY_SIZE} bytes, or those as text in base64: 44 characters that end with =, and no quotes"
        raise UsageError(f"encryption key {position} is {found}, but must be {forms}")
    return bytes(key)


def _id_of(key: bytes) -> str:
    return hmac.digest(key, b"perdure key id", "sha256").hex()[:8]


def unreadable(what: str) -> StoreError:
    cause = "this engine's encryption_keys lack its key, or its stored text has been changed or moved"
    return StoreError(f"{what} cannot be decrypted: {cause}")


class Cipher:
    """It writes with the first key, unless that is `None`, and reads with any. With no keys it changes nothing."""

    def __init__(self, keys: Sequence[bytes | None] = (), leases_in: Callable[[str], Iterable[str]] = list) -> None:
        """`leases_in` gives the names of the leases that an agenda has."""
        self.keys: dict[str, Any] = {}
        if keys:
            with extra("encryption"):
                from cryptography.hazmat.primitives.ciphers.aead import AESGCM
            self.keys = {_id_of(key): AESGCM(key) for key in keys if key}
        self.writing_id = _id_of(keys[0]) if keys and keys[0] else ""
        # What the database lists it under. One that has keys but writes plainly is listed too.
        self.listed_id = self.writing_id or (PLAIN if keys else "")
        self.leases_in = leases_in

    def admit(self, listed: Iterable[str]) -> None:
        """Refuse a database that may have data under a key which this one lacks."""
        if missing := sorted(set(listed) - {PLAIN, *self.keys}):
            ours = f"has only {', '.join(self.keys)}" if self.keys else "has no encryption_keys"
            raise StoreError(
                f"the database is encrypted, and needs the key with the id {', and that with '.join(missing)}; "
                f"this engine {ours}. Nothing was changed"
            )

    def encrypt(self, table: str, row: Values) -> Values:
        return self._mapped(table, row, self._encrypt) if self.writing_id and table in COLUMNS else row

    def decrypt(self, table: str, row: Values) -> Values:
        """`row` has the table's first columns. Raises `StoreError` if it cannot be read."""
        return self._mapped(table, row, self._decrypt) if table in COLUMNS else row

    def reencrypt(self, table: str, row: Values) -> Values:
        """The row as it would be written now. A text that is so already stays as it is."""

        def renew(text: str, column: str, place: Values) -> str:
            is_current = text.startswith(f"{ENCRYPTED}{self.writing_id}:")
            plain = text if is_current else self._decrypt(text, column, place)
            return self._encrypt(plain, column, place) if self.writing_id else plain

        return self._mapped(table, row, renew)

    def encrypt_change(self, change: Change) -> Change:
        """The texts that a light change does not write are left out, so that none can be stored unencrypted."""
        row = change.row
        if not change.is_light:
            row = Row._make(self.encrypt("instances", row))
        else:
            agenda = row.agenda
            if agenda and self.writing_id:
                agenda = self._encrypt(agenda, "agenda", ("instances", row.id))
            row = Row._make((row.id, *_UNWRITTEN, *row[FIRST_PLAN:-1], agenda))
        added = [(table, self.encrypt(table, values)) for table, values in change.added]
        flags = change.is_light, change.is_new
        return Change(row, change.base, added, change.removed, *flags, change.precondition, change.race)

    def decrypt_instance(self, row: Row) -> Row:
        """One that cannot be read is given as it is, and fails where it is used, so that it holds up no others."""
        try:
            return Row._make(self.decrypt("instances", row))
        except StoreError:
            return row

    def _mapped(self, table: str, row: Values, change: _Change) -> Values:
        values, place = list(row), (table, *row[: ALL_TABLES[table][1]])
        for position, column in COLUMNS[table]:
            state, end, text = "", "", row[position]
            if column == "frame":
                state, end, text = text.partition("\n")
            if text:
                values[position] = state + end + change(text, column, place)
        return tuple(values)

    def _encrypt(self, text: str, column: str, place: Values) -> str:
        if text[0] == ENCRYPTED:
            return text
        nonce = os.urandom(_NONCE_SIZE)
        data = nonce + self.keys[self.writing_id].encrypt(nonce, text.encode(), dumps([*place, column]).encode())
        encrypted = f"{ENCRYPTED}{self.writing_id}:{binascii.b2a_base64(data, newline=False).decode()}"
        return " ".join([encrypted, *self.leases_in(text)]) if column == "agenda" else encrypted

    def _decrypt(self, text: str, column: str, place: Values) -> str:
        if text[0] != ENCRYPTED:
            return text
        id, _, encoded = text[1:].partition(" ")[0].partition(":")
        try:
            data, bound_to = binascii.a2b_base64(encoded), dumps([*place, column]).encode()
            plain: bytes = self.keys[id].decrypt(data[:_NONCE_SIZE], data[_NONCE_SIZE:], bound_to)
        except Exception:  # The library's own error cannot be named here, since it is optional.
            what = f"the {column} of {list(place[1:])} in {place[0].replace('_', ' ')}, under the key {id!r:.12},"
            raise unreadable(what) from None
        return plain.decode()
