"""Read images from a request, with a size limit and timeouts."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import parse_qsl

from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from castscan.server.settings import ServerSettings
from castscan.structures.part_id import decode_text

DRAIN_TIMEOUT_SECONDS = 1


class Upload(NamedTuple):
    images: list[tuple[str | None, bytes]]  # (filename, content)
    fields: list[tuple[str, str]]


class _FormParser(MultiPartParser):
    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


def parse_query(request: Request) -> list[tuple[str, str]]:
    """Parse losslessly: Starlette replaces invalid UTF-8 bytes, which makes different part IDs equal."""
    pairs = parse_qsl(request.scope["query_string"].decode("latin-1"), keep_blank_values=True, encoding="latin-1")
    return [(key, decode_text(value.encode("latin-1"))) for key, value in pairs]


async def receive_upload(request: Request, settings: ServerSettings, max_bytes: int, max_file_count: int = 1) -> Upload:
    """Return the files of a multipart form, or else the raw body."""
    chunks = _iter_body_chunks(request, settings, max_bytes)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        return Upload([(None, b"".join([chunk async for chunk in chunks]))], [])
    parser = _FormParser(request.headers, chunks, max_files=max_file_count, max_fields=8, max_part_size=1000)
    parser.spool_max_size = max_bytes
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"the form cannot be parsed: {getattr(error, 'message', error)}") from error
    images = [(part.filename, await part.read()) for _, part in form.multi_items() if isinstance(part, UploadFile)]
    await form.close()
    if not parser.is_complete:
        raise HTTPException(400, "the form has no closing boundary, so it may be truncated")
    if not images:
        raise HTTPException(400, "the form has no file; send the image as a file field or as the request body")
    return Upload(images, [(key, value) for key, value in form.multi_items() if isinstance(value, str)])


async def drain_request(request: Request) -> None:
    """Discard a rejected upload, or a client that is still sending gets a connection reset instead of the response."""
    is_unread = not getattr(request.state, "has_started_reading", False)
    if getattr(request.state, "is_body_complete", False) or (is_unread and "expect" in request.headers):
        return
    with suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_TIMEOUT_SECONDS):
            while (await request.receive()).get("more_body"):
                pass


async def _iter_body_chunks(request: Request, settings: ServerSettings, max_bytes: int) -> AsyncGenerator[bytes]:
    size_error_message = f"the upload exceeds the limit of {max_bytes / 10**6:g} MB"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, size_error_message)
    request.state.has_started_reading = True
    get_time = asyncio.get_running_loop().time
    deadline, byte_count, has_more_body = get_time() + settings.upload_timeout_seconds, 0, True
    while has_more_body:
        try:
            async with asyncio.timeout_at(min(deadline, get_time() + settings.stall_timeout_seconds)):
                message = await request.receive()
        except TimeoutError:
            raise HTTPException(408, "the upload stalled or timed out", {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        has_more_body = message.get("more_body", False)
        request.state.is_body_complete = not has_more_body
        byte_count += len(message.get("body", b""))
        if byte_count > max_bytes:
            raise HTTPException(413, size_error_message)
        yield message.get("body", b"")
