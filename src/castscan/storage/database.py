"""The database of verdicts and defects: one SQLite file that several processes can append to."""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path, PurePath
from typing import Self
from urllib.parse import quote

from castscan.errors import CastscanError
from castscan.storage.dvc_outputs import find_enclosing_dvc_output
from castscan.storage.rows import SIZE_COLUMNS, DefectRow, InspectionRow, RecordRows, build_rows, restore_record
from castscan.structures.part_id import PART_ID_PADDING
from castscan.structures.record import Record

SCHEMA_VERSION = 2
APPLICATION_ID = int.from_bytes(b"cast")
BUSY_TIMEOUT_SECONDS = 30  # how long to wait for another process's write lock

_SCHEMA_1 = (
    """CREATE TABLE inspections (
        id INTEGER PRIMARY KEY,
        time TEXT NOT NULL,
        file TEXT,
        sha256 TEXT,
        part_id TEXT,
        model TEXT,
        verdict TEXT NOT NULL CHECK (verdict IN ('pass', 'reject', 'error')),
        reason TEXT,
        error TEXT,
        score REAL,
        photo_width INTEGER,
        photo_height INTEGER,
        path TEXT
    )""",
    """CREATE UNIQUE INDEX one_verdict ON inspections (sha256, ifnull(model, ''), ifnull(part_id, ''))
        WHERE verdict != 'error'""",
    """CREATE UNIQUE INDEX one_error
        ON inspections (sha256, ifnull(model, ''), ifnull(part_id, ''), ifnull(file, ''), ifnull(error, ''))
        WHERE verdict = 'error'""",
    f"""CREATE TABLE defects (
        id INTEGER PRIMARY KEY,
        inspection INTEGER NOT NULL REFERENCES inspections (id) ON DELETE CASCADE,
        class TEXT NOT NULL,
        score REAL NOT NULL,
        x1 REAL NOT NULL, y1 REAL NOT NULL, x2 REAL NOT NULL, y2 REAL NOT NULL,
        outline TEXT,
        outlined_by TEXT,
        box_stands_in INTEGER,
        {", ".join(f"{column} REAL" for column in SIZE_COLUMNS)}
    )""",
    "CREATE INDEX defects_of_inspection ON defects (inspection)",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
# _MIGRATIONS[n] migrates schema n to n + 1; an empty file has schema 0.
_MIGRATIONS = (
    _SCHEMA_1,
    (
        # A unique index dropped a part's latest verdict when an earlier row had the same image.
        "DROP INDEX one_verdict",
        "DROP INDEX one_error",
        "ALTER TABLE inspections ADD COLUMN pixel_sha256 TEXT",
        "CREATE INDEX inspections_of_file ON inspections (sha256, part_id)",
        "CREATE INDEX inspections_of_part ON inspections (part_id) WHERE part_id IS NOT NULL",
        "CREATE INDEX inspections_of_pixels ON inspections (pixel_sha256) WHERE part_id IS NOT NULL",
    ),
)
_LATEST_ROW_QUERY = """
    SELECT sha256, model, verdict, error, file, (SELECT count(*) FROM defects WHERE inspection = inspections.id)
    FROM inspections WHERE {} ORDER BY id DESC LIMIT 1
"""
_FIRST_PART_ID_QUERY = """
    SELECT part_id FROM inspections WHERE {} = ? AND part_id IS NOT NULL AND verdict != 'error' ORDER BY id LIMIT 1
"""


def _build_insert_statement(table: str, *columns: str) -> str:
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join(f':{column}' for column in columns)})"


_INSERT_INSPECTION = _build_insert_statement("inspections", "time", *InspectionRow.__annotations__)
_INSERT_DEFECT = _build_insert_statement("defects", "inspection", *DefectRow.__annotations__)


class Database:
    """Thread-safe. `is_stage_output` is for a DVC stage that recreates the database inside its own output."""

    def __init__(self, path: Path, *, is_stage_output: bool = False) -> None:
        self.path = path = Path(path)
        self._absolute_path = path.absolute()
        self._is_stage_output = is_stage_output
        _check_not_url(path)
        self._lock = threading.Lock()
        if not is_stage_output and (dvc_output := find_enclosing_dvc_output(path)):
            raise CastscanError(
                f"{path} is inside {dvc_output}, a DVC output that the next `dvc repro` or `dvc checkout` may delete. "
                "Keep the database outside it."
            )
        with wrap_database_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._connection = sqlite3.connect(
                path, timeout=BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                self._initialize_database()
                self._inode = path.stat().st_ino
            except BaseException:
                self._connection.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def add_record(self, record: Record) -> bool:
        """Store `record` and its defects atomically. Return False if it duplicates the latest row."""
        return self.add_rows([build_rows(record)]) == 1

    def add_rows(self, batch: Sequence[RecordRows]) -> int:
        """Store `batch` in one transaction, with one fsync. Return the number of inspections inserted."""
        with wrap_database_errors(self.path), self._open_transaction() as connection:
            self._check_inode()
            return sum(_insert_rows(connection, rows) for rows in batch)

    def find_first_part_id(self, pixel_digest: str, file_digest: str) -> str | None:
        """Return the part id under which these pixels first got a verdict. Rows of schema 1 have only `file_digest`."""
        with wrap_database_errors(self.path), self._lock:
            for column, digest in (("pixel_sha256", pixel_digest), ("sha256", file_digest)):
                if row := self._connection.execute(_FIRST_PART_ID_QUERY.format(column), (digest,)).fetchone():
                    return str(row[0]).strip(PART_ID_PADDING)
        return None

    def check_writable(self, timeout_seconds: float) -> None:
        """Raise unless a write could start within `timeout_seconds`. Does not acquire this object's lock."""
        with wrap_database_errors(self.path):
            self._check_inode()
            with closing(
                sqlite3.connect(build_uri(self._absolute_path, "rw"), timeout=timeout_seconds, uri=True)
            ) as connection:
                connection.execute("BEGIN IMMEDIATE")

    def _check_inode(self) -> None:
        """Raise if the file was deleted or replaced, because SQLite would silently keep writing to it."""
        if not self._absolute_path.exists() or self._absolute_path.stat().st_ino != self._inode:
            raise OSError("it was deleted, moved or replaced while it was open")

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            yield self._connection

    def _initialize_database(self) -> None:
        with self._open_transaction() as connection:
            is_empty = not connection.execute("SELECT 1 FROM sqlite_master").fetchall()
            for version in range(0 if is_empty else _check_schema(connection, self.path), SCHEMA_VERSION):
                for statement in (*_MIGRATIONS[version], f"PRAGMA user_version = {version + 1}"):
                    connection.execute(statement)
        if self._is_stage_output:
            self._connection.execute("PRAGMA synchronous = OFF")
            return
        # With a write-ahead log, a long export never blocks writers. The busy timeout does not cover this lock.
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._connection.execute("PRAGMA synchronous = FULL")


@contextmanager
def open_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection to a snapshot that later writes do not affect. Rows can be indexed by column name."""
    _check_not_url(path)
    if not path.is_file():
        raise CastscanError(f"There is no database at {path}. `castscan predict --db` creates one.")
    with (
        wrap_database_errors(path),
        closing(sqlite3.connect(build_uri(path.resolve(), "ro"), timeout=BUSY_TIMEOUT_SECONDS, uri=True)) as connection,
    ):
        connection.row_factory = sqlite3.Row
        connection.execute("BEGIN")
        _check_schema(connection, path)
        yield connection


def read_record(connection: sqlite3.Connection, inspection_id: int) -> Record:
    """`connection` must be from `open_read_only`."""
    row = connection.execute("SELECT * FROM inspections WHERE id = ?", (inspection_id,)).fetchone()
    query = "SELECT * FROM defects WHERE inspection = ? ORDER BY id"
    return restore_record(row, connection.execute(query, (inspection_id,)))


def build_uri(path: PurePath, mode: str) -> str:
    """`Path.as_uri` puts a UNC path's server in the authority, which SQLite requires to be empty."""
    posix_path = path.as_posix()
    return f"file://{'' if posix_path.startswith('/') else '/'}{quote(os.fsencode(posix_path), safe='/:')}?mode={mode}"


def _check_not_url(path: Path) -> None:
    # The message omits the rest, which may contain a password. One letter before the colon is a Windows drive.
    if scheme := re.match(r"[A-Za-z][\w+]+:(?=/)", path.as_posix()):
        raise CastscanError(f"The database must be an SQLite file, such as inspections.db, not a {scheme[0]}// URL.")


def _insert_rows(connection: sqlite3.Connection, rows: RecordRows) -> bool:
    if _is_duplicate_of_latest_row(connection, rows.inspection, len(rows.defects)):
        return False
    timestamp = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    cursor = connection.execute(_INSERT_INSPECTION, {**rows.inspection, "time": timestamp})
    connection.executemany(_INSERT_DEFECT, [{**row, "inspection": cursor.lastrowid} for row in rows.defects])
    return True


def _is_duplicate_of_latest_row(connection: sqlite3.Connection, row: InspectionRow, defect_count: int) -> bool:
    """Compare with the part's latest row or, without a part id, with the image's."""
    if row["sha256"] is None:
        return False
    condition = "sha256 = :sha256 AND part_id IS NULL" if row["part_id"] is None else "part_id = :part_id"
    latest_row = connection.execute(_LATEST_ROW_QUERY.format(condition), row).fetchone()
    if latest_row is None:
        return False
    *result, latest_file, latest_defect_count = latest_row
    if result != [row["sha256"], row["model"], row["verdict"], row["error"]]:
        return False
    return bool(latest_file == row["file"] if row["verdict"] == "error" else latest_defect_count >= defect_count)


def _check_schema(connection: sqlite3.Connection, path: Path) -> int:
    """Return the schema version."""
    (application_id,) = connection.execute("PRAGMA application_id").fetchone()
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if application_id != APPLICATION_ID:
        raise CastscanError(f"{path} is not a castscan database, and was not modified. Specify another file.")
    if not 1 <= version <= SCHEMA_VERSION:
        raise CastscanError(
            f"{path} has schema version {version}, but this castscan supports up to {SCHEMA_VERSION}. Upgrade castscan."
        )
    return int(version)


@contextmanager
def wrap_database_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError) as error:
        raise CastscanError(f"The database {path} cannot be used: {error}.") from error
