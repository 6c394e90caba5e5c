"""`castscan predict`."""

import gc
import signal
import sys
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from castscan.cli.options import DEFAULT_DATABASE_PATH, DeviceOption, ModelArgument
from castscan.errors import CastscanError

if TYPE_CHECKING:
    from concurrent.futures import Future

    from castscan.inference.frames import Frame
    from castscan.inspector import Inspection
    from castscan.station.service import InspectionStation
    from castscan.structures.record import Record


def run_predict(
    model_directory: ModelArgument,
    input_paths: Annotated[
        list[Path] | None, typer.Argument(metavar="PATH...", help="Images, or directories of images.")
    ] = None,
    use_jsonl: Annotated[bool, typer.Option("--jsonl", help="Print one JSON record per line, not a table.")] = False,
    min_score: Annotated[
        float | None, typer.Option(metavar="S", help="List defects with at least this score. Never changes a verdict.")
    ] = None,
    overlay_directory: Annotated[
        Path | None, typer.Option("--draw", metavar="DIR", help="Save each image here, with its defects outlined.")
    ] = None,
    database_path: Annotated[
        Path | None,
        typer.Option("--db", metavar="FILE", help=f"Log to this database. With --watch: {DEFAULT_DATABASE_PATH}."),
    ] = None,
    part_id: Annotated[str | None, typer.Option(metavar="ID", help="The part that these images show.")] = None,
    watch_directory: Annotated[
        Path | None, typer.Option("--watch", metavar="DIR", help="Inspect images as they arrive in this directory.")
    ] = None,
    timeout_seconds: Annotated[
        float,
        typer.Option("--patience", min=0, metavar="SECONDS", help="With --watch, the timeout for an incomplete file."),
    ] = 30,
    device: DeviceOption = "auto",
) -> None:
    """Print a verdict and the defects for each image.

    A reject exits with 0. An image that cannot be inspected gets the verdict `error`, and the exit status is 1.
    """
    if bool(input_paths) == bool(watch_directory):
        raise CastscanError("Specify the images or directories to inspect, or a directory to --watch, but not both.")
    if watch_directory and part_id:
        raise CastscanError("--part-id cannot be used with --watch: it names one part, and --watch inspects many.")
    if min_score is not None and not 0 <= min_score <= 1:
        raise CastscanError(f"--min-score must be from 0 to 1, not {min_score}.")

    from castscan.cli import printing
    from castscan.loading import load
    from castscan.station.service import InspectionStation
    from castscan.storage.database import Database
    from castscan.structures.part_id import normalize_part_id
    from castscan.visualization.overlay import OverlayWriter

    part_id = normalize_part_id(part_id)
    input_directories = [path for path in (*(input_paths or ()), watch_directory) if path and path.is_dir()]
    image_paths = _collect_image_paths(input_paths or [])
    inspector = load(model_directory, device)
    overlay_writer = (
        OverlayWriter(overlay_directory, input_directories, image_paths, inspector.card.plan.pixel_range)
        if overlay_directory
        else None
    )
    verdict_counts: Counter[str] = Counter()

    def report_record(record: Record, frame: Frame) -> None:
        print(printing.format_json_line(record) if use_jsonl else printing.format_table_row(record), flush=True)
        verdict_counts[record["verdict"]] += 1
        if overlay_writer and isinstance(frame.content, bytes):
            overlay_writer.write_overlay(record, frame.content)

    with ExitStack() as stack:
        database = (
            stack.enter_context(Database(database_path or DEFAULT_DATABASE_PATH))
            if database_path or watch_directory
            else None
        )
        station = stack.enter_context(InspectionStation(inspector, database, keep_order=True))
        print(printing.describe_model(inspector), file=sys.stderr)
        if not use_jsonl:
            print(printing.TABLE_HEADER, flush=True)
        if watch_directory:
            _run_watcher(station, watch_directory, report_record, min_score, timeout_seconds)
        else:
            _inspect_files(station, image_paths, report_record, min_score, part_id)
    print(printing.format_totals(verdict_counts), file=sys.stderr)
    if verdict_counts["error"]:
        raise typer.Exit(1)


def _collect_image_paths(input_paths: list[Path]) -> list[str]:
    from castscan.images.discovery import iter_image_paths

    image_paths = []
    for path in input_paths:
        expanded_paths = list(iter_image_paths(path)) if path.is_dir() else [str(path)]
        if not expanded_paths:
            raise CastscanError(f"{path} contains no JPEG, PNG, TIFF, BMP or WebP image.")
        image_paths += expanded_paths
    return image_paths


def _inspect_files(
    station: InspectionStation,
    image_paths: list[str],
    on_record: Callable[[Record, Frame], None],
    min_score: float | None,
    part_id: str | None,
) -> None:
    from castscan.inference.frames import capture_frame

    pending: deque[tuple[Future[Inspection], Frame]] = deque()

    def report_oldest() -> None:
        pending[0][0].exception()  # waits while it is still queued, so that an interrupt does not drop it
        future, frame = pending.popleft()
        on_record(future.result().get_reported_record(), frame)

    try:
        for frame in map(capture_frame, image_paths):
            pending.append((station.submit_image(frame, min_score, part_id), frame))
            while pending and pending[0][0].done():
                report_oldest()
        while pending:
            report_oldest()
    except KeyboardInterrupt:  # the station still stores the submitted images
        while pending:
            report_oldest()
        raise


def _run_watcher(
    station: InspectionStation,
    directory: Path,
    on_record: Callable[[Record, Frame], None],
    min_score: float | None,
    timeout_seconds: float,
) -> None:
    from castscan.station.watcher.directory_watcher import DirectoryWatcher

    with closing(DirectoryWatcher(station, directory, on_record, min_score, timeout_seconds)) as watcher:
        # The capture thread takes the GIL several times per image, and would wait 5 ms for it each time.
        sys.setswitchinterval(0.0005)
        # With 50,000 files listed, a full garbage collection pauses every thread for long enough to miss an image.
        gc.set_threshold(*gc.get_threshold()[:2], 2**30)
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: watcher.stop_event.set())
        message = f"Watching {directory}, and logging to {watcher.database_path}. Ctrl-C stops."
        watcher.run(lambda: print(message, file=sys.stderr))
