"""Journal of processed files, so that a restart neither skips nor repeats an image."""

import json
import os
import sqlite3
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from castscan.errors import CastscanError
from castscan.station.watcher.snapshots import FileSignature
from castscan.storage.database import wrap_database_errors


class JournalEntry(NamedTuple):
    name: str
    signature: FileSignature
    digest: str | None  # None for a file that could not be read


class Journal:
    """An SQLite file. It stays locked, because two watchers of one directory would report every image twice."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with wrap_database_errors(path):
            self._connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
            try:
                self._connection.executescript("""
                    PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                    CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, entry TEXT);
                    CREATE TABLE IF NOT EXISTS contents (digest TEXT PRIMARY KEY, entry TEXT);
                """)
            except sqlite3.Error as error:
                self._connection.close()
                if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                    raise CastscanError(
                        "Another castscan process is watching this directory with this database."
                    ) from error
                raise
            entries = [
                _parse_entry(entry_json) for (entry_json,) in self._connection.execute("SELECT entry FROM files")
            ]
        self.entries = {entry.name: entry for entry in entries}

    def close(self) -> None:
        self._connection.close()

    def find_latest_entry(self, digest: str) -> JournalEntry | None:
        """Return the entry of the latest file whose bytes or pixels had `digest`."""
        with wrap_database_errors(self._path):
            row = self._connection.execute("SELECT entry FROM contents WHERE digest = ?", (digest,)).fetchone()
        return _parse_entry(row[0]) if row else None

    def has_same_write(self, entry: JournalEntry) -> bool:
        """Return whether the file of `entry` was already processed, under this name or before a rename."""
        if self.entries.get(entry.name) == entry._replace(digest=None):
            return True
        candidates = self.entries.get(entry.name), self.find_latest_entry(entry.digest or "")
        return any(
            candidate and (candidate.digest, candidate.signature.write_id) == (entry.digest, entry.signature.write_id)
            for candidate in candidates
        )

    def record_entry(self, entry: JournalEntry, inspected_digests: Iterable[str] = ()) -> None:
        """Store `entry`. If the file was just inspected, `inspected_digests` are those of its bytes and pixels."""
        entry_json = json.dumps(entry)
        with wrap_database_errors(self._path), self._connection as connection:
            connection.execute("REPLACE INTO files VALUES (?, ?)", (os.fsencode(entry.name), entry_json))
            connection.execute("UPDATE contents SET entry = ? WHERE digest = ?", (entry_json, entry.digest))
            connection.executemany(
                "REPLACE INTO contents VALUES (?, ?)", [(digest, entry_json) for digest in inspected_digests]
            )
        self.entries[entry.name] = entry

    def remove_entry(self, name: str) -> None:
        """Remove the entry of `name`, but keep its digests in the `contents` table."""
        if self.entries.pop(name, None):
            with wrap_database_errors(self._path), self._connection as connection:
                connection.execute("DELETE FROM files WHERE name = ?", (os.fsencode(name),))


def _parse_entry(entry_json: str) -> JournalEntry:
    name, signature, digest = json.loads(entry_json)
    return JournalEntry(name, FileSignature(*signature), digest)
