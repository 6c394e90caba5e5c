"""Download of initial weights that `params.yaml` specifies by URL."""

import hashlib
import logging
import shutil
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import urlopen

from torch.hub import get_dir

from castscan.errors import CastscanError
from castscan.files import write_atomically

logger = logging.getLogger(__name__)

SOCKET_TIMEOUT_SECONDS = 30


def fetch_checkpoint(url: str) -> Path:
    """Download `url` into torch's cache unless it is already cached, and return the local path."""
    filename = PurePosixPath(urlsplit(url).path).name
    path = Path(get_dir(), "checkpoints", f"{hashlib.sha256(url.encode()).hexdigest()[:12]}-{filename}")
    if path.is_file():
        return path
    logger.info("Downloading %s", url)
    try:
        # torch.hub's downloader has no timeout, and would cache a truncated response.
        with (
            urlopen(url, timeout=SOCKET_TIMEOUT_SECONDS) as response,
            write_atomically(path) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            shutil.copyfileobj(response, file)
            if response.length:
                raise HTTPException(f"the response is truncated by {response.length} bytes")
    except (OSError, HTTPException, ValueError) as error:
        raise CastscanError(
            f"Could not fetch the initial weights {filename}: {error}. Download {url} on any computer, and set the "
            "detector's `start` to the file's path. To train without them, set `start` to null and `backbone` to "
            "an ImageNet model from timm, such as resnet50.a1_in1k."
        ) from error
    return path
