"""Copy each input image immediately: a camera reuses its buffer or its file name for the next frame."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from castscan.images import Image, ImageError, read_image_bytes

type ImageSource = str | os.PathLike[str] | bytes | bytearray | memoryview | NDArray[Any] | Image

WORKER_COUNT = 2  # decoding or segmenting one image overlaps with the forward pass of another


class Frame(NamedTuple):
    """A private copy of an image, or the error that reading it raised."""

    content: bytes | NDArray[Any] | Image | ImageError
    name: str = ""
    path: str | None = None  # None for an upload or an array, whose name is not a local path


def capture_frame(source: ImageSource, name: str | None = None) -> Frame:
    if isinstance(source, str | os.PathLike):
        path = os.fspath(source)
        try:
            return Frame(read_image_bytes(Path(path)), name or path, path)
        except ImageError as error:
            return Frame(error, name or path, path)
    if isinstance(source, bytes | bytearray) or (isinstance(source, memoryview) and source.ndim == 1):
        return Frame(bytes(source), name or "")
    if isinstance(source, Image):
        return Frame(replace(source, pixels=source.pixels.copy()), name or "")
    try:
        return Frame(np.array(source, order="C"), name or "")
    except ValueError as error:  # a ragged list
        return Frame(ImageError(f"not an array of pixels ({error})", name or ""), name or "")


def map_frames[Result](function: Callable[[Frame], Result], sources: Iterable[ImageSource]) -> Iterator[Result]:
    """Apply `function` in worker threads, and yield the results in order. If `sources` raises, yield them first."""
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        pending: deque[Future[Result]] = deque()
        try:
            for source in sources:
                pending.append(pool.submit(function, capture_frame(source)))
                while pending and (len(pending) > 2 * WORKER_COUNT or pending[0].done()):
                    yield pending.popleft().result()
        except Exception, KeyboardInterrupt:
            yield from (future.result() for future in pending)
            raise
        yield from (future.result() for future in pending)
