"""The file: a zip of `manifest.json`, `tuning.json` and `program.pt2`, which is `torch.export.save`'s."""

import hashlib
import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparsa.io.files import replacing
from sparsa.runtime.tuning import choices

_FORMAT_VERSION = 1
_MANIFEST, _TUNING, _PROGRAM = "manifest.json", "tuning.json", "program.pt2"
_FIELDS = {"torch": str, "device": str, "inputs": list, "on_host": list}


class Contents(NamedTuple):
    manifest: dict[str, Any]  # `_FIELDS`
    tuned: list[choices.Choice]
    program: bytes


def _digest(fields: dict[str, Any], *parts: bytes) -> str:
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True).encode())
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def write(path: Path, contents: Contents) -> None:
    fields, tuning = contents.manifest | {"torch": str(torch.__version__)}, choices.encode(contents.tuned)
    header = {
        "format": "sparsa export",
        "version": _FORMAT_VERSION,
        "sha256": _digest(fields, tuning, contents.program),
    }
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, data in ((_MANIFEST, json.dumps(header | fields)), (_TUNING, tuning), (_PROGRAM, contents.program)):
            archive.writestr(name, data)


def read(path: Path) -> Contents:
    """Raises `ValueError`, with the file's name, unless it is whole."""
    data = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise ValueError("it has been compressed again")  # and so could expand without bound
            manifest = _checked_header(json.loads(archive.read(_MANIFEST)))
            tuning, program = archive.read(_TUNING), archive.read(_PROGRAM)
        fields = {name: manifest[name] for name in _FIELDS if isinstance(manifest.get(name), _FIELDS[name])}
        if len(fields) < len(_FIELDS) or manifest.get("sha256") != _digest(fields, tuning, program):
            raise ValueError("its checksum does not match, so it is damaged")
        return Contents(fields, choices.decode(tuning), program)
    except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OverflowError, RuntimeError) as error:
        raise ValueError(f"cannot load {path}: it is damaged, or is no sparsa export ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None


def _checked_header(manifest: Any) -> dict[str, Any]:
    if not isinstance(manifest, dict) or manifest.get("format") != "sparsa export":
        raise ValueError("it is no sparsa export")
    if manifest.get("version") != _FORMAT_VERSION:
        raise ValueError(f"this sparsa reads export format {_FORMAT_VERSION}, got {manifest.get('version')!r}")
    return manifest
