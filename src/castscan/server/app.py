"""HTTP routes of the inspection server."""

import asyncio
import logging
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from castscan.benchmark.hardware import describe_hardware
from castscan.benchmark.profiler import BatchProfile, Profiler
from castscan.errors import CastscanError
from castscan.images import ImageError
from castscan.inference.frames import Frame
from castscan.params.bench import MAX_BATCH_SIZE
from castscan.server import pages, schemas
from castscan.server.auth import authorize_request
from castscan.server.settings import ServerSettings
from castscan.server.uploads import drain_request, parse_query, receive_upload
from castscan.station.duplicate_frames import FrozenCameraError
from castscan.station.queue_slots import QueueFullError
from castscan.station.service import InspectionStation, StorageError
from castscan.structures.part_id import normalize_part_id
from castscan.structures.record import Record, build_error_record

logger = logging.getLogger(__name__)

BENCH_UPLOAD_SIZE_FACTOR = 4  # size limit of a /bench request, as a multiple of max_upload_bytes


class _DirectRoute(APIRoute):
    """Bypasses FastAPI's dependency injection, which takes longer than the rest of the route."""

    def get_route_handler(self) -> Callable[..., Any]:
        return self.endpoint


def create_app(station: InspectionStation, settings: ServerSettings, weights_id: str | None = None) -> FastAPI:
    inspector, metrics = station.inspector, station.enable_metrics()
    card, hardware = inspector.card, describe_hardware(inspector.device)
    benchmark_lock = asyncio.Lock()

    async def require_authorization(request: Request) -> None:
        authorize_request(request, settings.token)

    api_router = APIRouter(dependencies=[Depends(require_authorization)])

    async def inspect_image(request: Request) -> Response:
        """Inspect one image, sent as the request body or as the file field of a multipart form."""
        authorize_request(request, settings.token)
        query = parse_query(request)
        _parse_options(query)  # reject invalid options before reading the upload
        # Reserved before the upload is read, so that the queue also bounds memory.
        with station.slots.reserve_slot(timeout_seconds=0) as slot:
            [(filename, content)], fields = await receive_upload(request, settings, settings.max_upload_bytes)
            options = _parse_options(query + fields)
            frame = Frame(content, options.name or filename or "upload")
            future = station.submit_image(frame, options.min_score, options.part_id, slot=slot)
        inspection = await asyncio.wrap_future(future)
        if isinstance(inspection.error, StorageError):
            logger.error("%s", inspection.error)
        body = to_json(inspection.get_reported_record())
        return Response(body, _get_status_code(inspection.error), media_type="application/json")

    # Each route's `name` determines its OpenAPI operation ID, which generated clients depend on.
    @api_router.get(
        "/health",
        name="health",
        responses={503: {"model": schemas.Health, "description": "Verdicts cannot be stored."}},
    )
    async def get_health(response: Response) -> schemas.Health:
        """Return the server status, the model and the escape rate bound of its threshold."""
        storage_error = await asyncio.to_thread(station.check_storage)
        response.status_code = 503 if storage_error else 200
        return schemas.Health(
            status="failing" if storage_error else "ok",
            error=storage_error,
            model=inspector.model_id,
            trained_weights=weights_id,
            device=inspector.device,
            hardware=hardware,
            **card.model_dump(include={"detector", "runtime", "classes", "synthetic"}),
            **card.verdict.model_dump(include={"threshold", "escape_bound", "statement"}),
            max_upload_bytes=settings.max_upload_bytes,
            in_flight=station.slots.reserved_count,
            logging=station.database is not None,
        )

    @api_router.get("/metrics", name="metrics", response_class=Response)
    async def get_metrics() -> Response:
        """Return counters and latencies in the Prometheus text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @api_router.post(
        "/bench", name="bench", responses=schemas.ERROR_RESPONSES, openapi_extra=schemas.IMAGE_REQUEST_BODY
    )
    async def benchmark_batch(request: Request, response: Response) -> BatchProfile:
        """Measure latency and power on the server for a form of images. No verdicts are returned or stored."""
        if benchmark_lock.locked():
            raise HTTPException(503, "another benchmark batch is running", {"Retry-After": "1"})
        async with benchmark_lock:
            with station.slots.reserve_slot(timeout_seconds=0):
                upload = await receive_upload(
                    request, settings, BENCH_UPLOAD_SIZE_FACTOR * settings.max_upload_bytes, MAX_BATCH_SIZE
                )
                start_time = time.perf_counter()
                images = [content for _, content in upload.images]
                try:
                    profile = await asyncio.to_thread(lambda: Profiler(inspector).profile_batch(images))
                except CastscanError as error:
                    raise HTTPException(422, str(error)) from error
        response.headers["Server-Timing"] = f"total;dur={(time.perf_counter() - start_time) * 1000:.3f}"
        return profile

    async def handle_error(request: Request, error: Exception) -> Response:
        status_code, message, headers = _describe_error(error)
        metrics.rejected_requests.labels(status_code).inc()
        await drain_request(request)
        record = build_error_record(request.query_params.get("name", "upload"), message, inspector.model_id)
        return JSONResponse(record, status_code, headers)

    # FastAPI's documentation page loads scripts from a CDN, and production line computers are offline.
    app = FastAPI(title="castscan", version=version("castscan"), docs_url=None, redoc_url=None)
    for exception_type in (HTTPException, QueueFullError, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(exception_type, handle_error)
    app.router.add_api_route(
        "/inspect",
        inspect_image,
        name="inspect",
        methods=["POST"],
        response_model=Record,
        responses=schemas.ERROR_RESPONSES,
        openapi_extra=schemas.IMAGE_REQUEST_BODY | schemas.QUERY_PARAMETERS,
        route_class_override=_DirectRoute,
    )
    app.include_router(api_router)
    app.include_router(pages.create_router(settings))
    return app


def _parse_options(fields: list[tuple[str, str]]) -> schemas.InspectOptions:
    values: dict[str, str] = {}
    for key, value in fields:
        if key not in schemas.InspectOptions.model_fields:
            raise HTTPException(
                400, f"unknown field {key!r}; the fields are {', '.join(schemas.InspectOptions.model_fields)}"
            )
        if value and values.setdefault(key, value) != value:
            raise HTTPException(400, f"{key} is given twice, as {values[key]!r} and {value!r}")
    try:
        options = schemas.InspectOptions.model_validate(values)
        normalize_part_id(options.part_id)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from error
    except CastscanError as error:
        raise HTTPException(400, str(error)) from error
    return options


def _get_status_code(inspection_error: Exception | None) -> int:
    match inspection_error:
        case None:
            return 200
        case ImageError():
            return 422
        case FrozenCameraError():
            return 409
    return 500


def _describe_error(error: Exception) -> tuple[int, str, dict[str, str]]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail, dict(error.headers or {})
    if isinstance(error, QueueFullError):
        return 503, str(error), {"Retry-After": "1"}
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors()), {}
    if isinstance(error, ClientDisconnect):
        return 400, "the client disconnected during the upload", {}
    return 500, "internal server error; see the server log for the cause", {}
