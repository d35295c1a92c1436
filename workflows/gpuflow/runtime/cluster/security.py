"""Throw-away TLS credentials for clusters that scripts start."""

import json
import os
from pathlib import Path

from distributed import Security

from gpuflow.errors import InputError
from gpuflow.io.paths import PathLike


def write_credentials(folder: PathLike) -> Path:
    """Create `folder`, readable by its owner alone, with a key and a Dask configuration.

    A scheduler, workers and clients that have ``DASK_CONFIG`` set to it accept only each other.
    """
    place = Path(folder).expanduser().resolve()
    try:
        place.mkdir(mode=0o700, parents=True, exist_ok=True)
        if any(place.iterdir()):
            raise InputError(f"{place} is not empty; name a new folder for the credentials.")
        place.chmod(0o700)
    except OSError as error:
        raise InputError(f"Cannot use {place} ({error.strerror}); name another folder.") from error

    security = Security.temporary()
    pair = {"cert": str(place / "cert.pem"), "key": str(place / "key.pem")}
    tls = {"ca-file": pair["cert"], "scheduler": pair, "worker": pair, "client": pair}
    comm = {"default-scheme": "tls", "require-encryption": True, "tls": tls}
    for name, text in {
        "cert.pem": security.tls_client_cert,
        "key.pem": security.tls_client_key,
        "dask.yaml": json.dumps({"distributed": {"comm": comm}}, indent=2, ensure_ascii=False),
    }.items():
        descriptor = os.open(place / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            file.write(text)
    return place
