"""Collections that spill to a temporary file, for lists with an entry for each of a million files.

They are not thread-safe.
"""

import pickle
import sqlite3
import weakref
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

Value = TypeVar("Value")


def scratch_database(owner: object) -> sqlite3.Connection:
    """Opens a temporary database, with a small memory cache, that is deleted with `owner`."""
    database = sqlite3.connect("", check_same_thread=False)  # Any thread may collect the owner.
    database.execute("PRAGMA journal_mode = OFF")
    weakref.finalize(owner, database.close)
    return database


def as_bytes(text: str) -> bytes:
    """Encodes text for SQLite, which refuses the lone surrogates that names and JSON may hold."""
    return text.encode(errors="surrogatepass")


class DiskList(Generic[Value]):
    def __init__(self, values: Iterable[Value] = ()) -> None:
        self._database = scratch_database(self)
        self._database.execute("CREATE TABLE items (value)")
        self._length = 0
        self.extend(values)

    def append(self, value: Value) -> None:
        self._database.execute("INSERT INTO items VALUES (?)", (pickle.dumps(value),))
        self._length += 1

    def extend(self, values: Iterable[Value]) -> None:
        for value in values:
            self.append(value)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Value]:
        for (value,) in self._database.execute("SELECT value FROM items ORDER BY rowid"):
            yield pickle.loads(value)


class DiskMap(Generic[Value]):
    """A map on disk. Like a dict, it keeps its keys in the order of their first insertion."""

    def __init__(self) -> None:
        self._database = scratch_database(self)
        self._database.execute("CREATE TABLE items (key UNIQUE, value)")

    def __setitem__(self, key: str, value: Value) -> None:
        self._database.execute(
            "INSERT INTO items VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
            (as_bytes(key), pickle.dumps(value)),
        )

    def get(self, key: str) -> Value | None:
        query = "SELECT value FROM items WHERE key = ?"
        row = self._database.execute(query, (as_bytes(key),)).fetchone()
        return pickle.loads(row[0]) if row else None

    def __contains__(self, key: str) -> bool:
        query = "SELECT 1 FROM items WHERE key = ?"
        return self._database.execute(query, (as_bytes(key),)).fetchone() is not None

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM items").fetchone()[0])

    def items(self, *, by_key: bool = False) -> Iterator[tuple[str, Value]]:
        query = f"SELECT key, value FROM items ORDER BY {'key' if by_key else 'rowid'}"
        for key, value in self._database.execute(query):
            yield key.decode(errors="surrogatepass"), pickle.loads(value)

    def values(self) -> Iterator[Value]:
        return (value for _, value in self.items())


class DiskSet(DiskMap[None]):
    def __init__(self, keys: Iterable[str] = ()) -> None:
        super().__init__()
        self.update(keys)

    def update(self, keys: Iterable[str]) -> None:
        for key in keys:
            self[key] = None
