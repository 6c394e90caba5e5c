"""Read and parse label files, with limits on size and nesting depth."""

import json
from pathlib import Path
from typing import Any, cast
from xml.etree.ElementTree import Element

from lxml import etree

from castscan.dataset.formats.annotations import LabelError

MAX_LABEL_BYTES = 500_000_000
_REEXPORT_HINT = "Copy or export the file again; if it contains no labels, move it out of the dataset."
_ENCODING_HINT = "Save it as UTF-8."


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_LABEL_BYTES:
            raise LabelError(f"over the limit of {MAX_LABEL_BYTES // 10**6} MB", "Export the labels in several files.")
        return path.read_bytes()
    except OSError as error:
        raise LabelError(f"can't be read: {error.strerror}", "Grant read permission on it.") from error


def read_text(path: Path, errors: str = "strict") -> str:
    """Decode UTF-8, UTF-16 or UTF-32. A legacy encoding cannot be detected reliably, and would corrupt class names."""
    content = read_bytes(path)
    try:
        return content.decode(json.detect_encoding(content), errors)
    except UnicodeDecodeError as error:
        raise LabelError(f"not UTF-8 text (byte {error.start})", _ENCODING_HINT) from error


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path))
    except RecursionError as error:
        raise LabelError("nested too deeply for any label format", _REEXPORT_HINT) from error
    except UnicodeDecodeError as error:
        raise LabelError(f"not UTF-8 text (byte {error.start})", _ENCODING_HINT) from error
    except ValueError as error:
        raise LabelError(f"not valid JSON, or cut off ({error})", _REEXPORT_HINT) from error


def read_xml(path: Path) -> Element:
    """Parse XML in any encoding that it declares. Tags become lower case, without their namespace."""
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path).lstrip(b" \t\r\n"), parser)
    except etree.XMLSyntaxError as error:
        message = "not valid XML in UTF-8 or in the encoding that it declares, or cut off"
        raise LabelError(f"{message} ({error.msg})", _REEXPORT_HINT) from error
    dtd = root.getroottree().docinfo.internalDTD
    if (dtd is not None and dtd.entities()) or next(root.iter(etree.Entity), None) is not None:
        raise LabelError("declares an XML entity, which no labeling tool does", "Remove its DOCTYPE.")
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return cast("Element", root)
