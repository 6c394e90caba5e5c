"""The upload page and the API documentation. Neither contains inspection data or loads external resources."""

import secrets
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader

from castscan.server.settings import ServerSettings


def create_router(settings: ServerSettings) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    templates = Environment(loader=PackageLoader("castscan.server"), autoescape=True)

    def render_page(template_name: str, **context: Any) -> HTMLResponse:
        nonce = secrets.token_urlsafe()
        policy = (
            f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; "
            "img-src data: blob:; connect-src 'self'; frame-ancestors 'none'"
        )
        html = templates.get_template(template_name).render(
            nonce=nonce, requires_token=bool(settings.token), max_upload_bytes=settings.max_upload_bytes, **context
        )
        return HTMLResponse(html, headers={"Content-Security-Policy": policy})

    @router.get("/")
    async def get_upload_page() -> HTMLResponse:
        return render_page("upload.html")

    @router.get("/docs")
    async def get_docs_page(request: Request) -> HTMLResponse:
        return render_page("docs.html", api=request.app.openapi())

    return router
