"""Without the printed link, a cluster of ours shows nothing."""

import os
import re
from http.client import HTTPConnection
from urllib.parse import urljoin, urlsplit

import psutil
import pytest
from distributed.dashboard.scheduler import applications

from gpuflow.runtime import dashboard_link
from gpuflow.runtime.cluster.clients import local_client
from gpuflow.runtime.planning.resources import Resources, local_resources


def get(url, **headers):
    parts = urlsplit(url)
    connection = HTTPConnection(parts.hostname, parts.port, timeout=30)
    connection.request("GET", url.partition(parts.netloc)[2], headers=headers)
    response = connection.getresponse()
    return response.status, response.read().decode(errors="replace")


def test_every_route_needs_the_link():
    with local_client(local_resources("cpu", 1, None)) as client:
        link = dashboard_link(client)
        status, page = get(link)
        assert (status, "Dask" in page) == (200, True)
        scripts = re.findall(r'<script[^>]* src="([^"]+)"', page)
        assert {get(urljoin(link, script))[0] for script in scripts} == {200}
        assert "tls://" in get(urljoin(link, "json/identity.json"))[1]

        routes = [
            *applications,
            "/health",
            "/metrics",
            "/json/identity.json",
            "/info/main/logs.html",
        ]
        assert get(urljoin(urljoin(link, "info/main/"), "../../../statics/css/base.css"))[0] == 200
        secret = urlsplit(link).path.split("/")[1]
        guesses = ["/", "//", "/sitemap.json", f"/{secret[:-1]}/status", f"/{secret}x/status"]
        root = link.partition(f"/{secret}")[0]
        assert len(routes) > 50
        upgrade = {"Connection": "Upgrade", "Upgrade": "websocket"}
        answers = {get(root + route) for route in (*routes, *guesses)}
        assert answers | {get(f"{root}/status/ws", **upgrade)} == {
            (403, "Open the whole link that the gpuflow job printed.")
        }

        ((address, process),) = client.run(os.getpid).items()
        sockets = psutil.Process(process).net_connections()
        assert [s.laddr.port for s in sockets if s.status == "LISTEN"] == [urlsplit(address).port]


def test_without_a_dashboard_no_page_is_served():
    with local_client(Resources("cpu", [], 1, 1 << 30), dashboard=False) as client:
        assert dashboard_link(client) is None
        with pytest.raises(ConnectionRefusedError):
            get(client.dashboard_link)


def test_a_cluster_of_the_users_keeps_its_own_link(threaded_cluster):
    with threaded_cluster(0) as client:
        assert dashboard_link(client) == client.dashboard_link
