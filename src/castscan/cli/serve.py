"""`castscan serve`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from castscan.cli.options import DEFAULT_DATABASE_PATH, DeviceOption, ModelArgument


def run_serve(
    model_directory: ModelArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 selects any free port.")] = 8000,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        typer.Option(envvar="CASTSCAN_TOKEN", help="Clients send it as `Authorization: Bearer TOKEN`."),
    ] = None,
    database_path: Annotated[
        Path, typer.Option("--db", metavar="FILE", help="The database that every verdict is logged to.")
    ] = DEFAULT_DATABASE_PATH,
    disable_database: Annotated[bool, typer.Option("--no-db", help="Log no verdicts.")] = False,
    max_upload_megabytes: Annotated[
        int, typer.Option("--max-upload", min=1, max=1000, metavar="MB", help="The maximum upload size.")
    ] = 64,
    queue_size: Annotated[
        int, typer.Option("--queue", min=0, metavar="N", help="The maximum number of queued images; more get a 503.")
    ] = 16,
    device: DeviceOption = "auto",
) -> None:
    """Serve POST /inspect, which returns an image's record, and a web page at /."""
    import logging

    from castscan.cli.printing import describe_model
    from castscan.loading import compute_weights_id, load
    from castscan.server.app import create_app
    from castscan.server.settings import ServerSettings
    from castscan.server.sockets import bind_socket, get_socket_url, run_server
    from castscan.station.service import InspectionStation
    from castscan.storage.database import Database

    logger = logging.getLogger(__name__)
    settings = ServerSettings(token or None, max_upload_megabytes * 10**6)
    with bind_socket(host, port, settings.token) as listener:
        inspector = load(model_directory, device)
        with (
            nullcontext() if disable_database else Database(database_path) as database,
            InspectionStation(inspector, database, queue_size) as station,
        ):
            app = create_app(station, settings, compute_weights_id(model_directory))
            logger.info(describe_model(inspector))
            logger.info(
                "Serving on %s, %s.",
                get_socket_url(listener),
                "logging nothing" if disable_database else f"logging to {database_path}",
            )
            run_server(app, listener)
