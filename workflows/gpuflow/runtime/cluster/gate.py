"""Hides a scheduler's dashboard from everyone who lacks its link.

All users of a machine can reach its loopback interface, and the dashboard shows paths and logs.
Start a scheduler with ``--preload gpuflow.runtime.cluster.gate``, and every route moves under a
secret path, which `dashboard_link` gives to the scheduler's clients.
"""

import hmac
import secrets
from collections.abc import Callable
from functools import cache, partial
from typing import Any
from urllib.parse import urlsplit

import dask.config
from distributed import Client, Scheduler
from tornado import httputil, routing, web

from gpuflow.runtime.cluster import dask_internals

#: Dask's setting for a scheduler that starts without a dashboard, since Bokeh is slow to import.
#: If it is true, the first visit brings one. If false, no page is served at all.
PAGES_ON_DEMAND = "gpuflow.dashboard"
_SECRET = "gpuflow-dashboard-secret"
# Some of Dask's relative links climb one folder too many, and would lose the secret.
_SPARE_FOLDER = "/dask"


def dask_setup(scheduler: Scheduler) -> None:
    """What Dask calls as the scheduler starts."""
    secret = secrets.token_urlsafe(24)
    server = dask_internals.http_server(scheduler)
    on_demand = dask.config.get(PAGES_ON_DEMAND, None)
    prepare = cache(partial(dask_internals.add_dashboard, scheduler)) if on_demand else lambda: None
    server.request_callback = _Gate(server.request_callback, secret, prepare)
    if on_demand is False:
        server.stop()
        secret = ""
    scheduler.set_metadata([_SECRET], secret)


def dashboard_link(client: Client) -> str | None:
    """The link that opens a cluster's dashboard, or None if it has none."""
    secret, link = client.get_metadata(_SECRET, default=None), client.dashboard_link
    if not link or secret is None:
        return link or None
    url = urlsplit(link)
    # What comes before the page may be the path of a proxy, such as JupyterHub's.
    proxy, _, page = url.path.rpartition("/")
    return url._replace(path=f"{proxy}/{secret}{_SPARE_FOLDER}/{page}").geturl() if secret else None


class _Refusal(web.RequestHandler):
    def prepare(self) -> None:
        self.set_status(403)
        self.finish("Open the whole link that the gpuflow job printed.")


class _Gate(routing.Router):
    """Takes the secret off the path. Dask's pages link relatively, as proxies need them to."""

    def __init__(self, application: Any, secret: str, prepare: Callable[[], None]) -> None:
        self._application, self._prefix, self._prepare = application, f"/{secret}/", prepare
        self._refusal = web.Application(default_handler_class=_Refusal)

    def find_handler(self, request: httputil.HTTPServerRequest, **options: Any) -> Any:
        length, uri = len(self._prefix), request.uri or ""
        if not hmac.compare_digest(uri[:length].encode(), self._prefix.encode()):
            return self._refusal.find_handler(request, **options)
        self._prepare()
        request.uri, request.path = (
            whole[length - 1 :].removeprefix(_SPARE_FOLDER) for whole in (uri, request.path)
        )
        return self._application.find_handler(request, **options)
