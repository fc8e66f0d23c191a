import httpx
from prometheus_client import CollectorRegistry

from eta_service.app import create_base_app
from tests.support.servers import serving


def test_no_server_has_fastapis_pages_which_load_scripts_from_a_cdn():
    with serving(create_base_app("Test", CollectorRegistry(), lambda: (True, {}))) as url:
        statuses = [httpx.get(url + path).status_code for path in ("/healthz", "/docs", "/redoc")]
    assert statuses == [200, 404, 404]
