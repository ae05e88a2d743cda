"""Errors and retries of the stores for Google Cloud Storage and Azure."""

import random
import secrets

import pytest

from tests.support.cluster import find_free_port
from tests.support.storage_servers import build_environment
from tests.support.store_fixtures import read_files, write_files
from tests.support.web_servers import serve_files
from zmr.errors import UsageError, ZmrError
from zmr.storage import cloud, get_store, retry


@pytest.fixture(autouse=True)
def _no_retry_delay(monkeypatch):
    monkeypatch.setattr(retry, "_INITIAL_DELAY_SECONDS", 0)
    monkeypatch.setattr(cloud, "_RETRY_CONFIG", {"max_retries": 0})


def list_azure_container(endpoint):
    url = f"az://container-{secrets.token_hex(4)}"
    variables = {"STORAGE_ACCOUNT_NAME": "account", "STORAGE_SAS_TOKEN": "sig=sesame", "STORAGE_ENDPOINT": endpoint}
    with build_environment("AZURE_", **variables):
        return get_store(url).list_directory(url)


def test_throttled_requests_are_retried(gcs, gcs_root):
    gcs.requests_to_throttle = 20
    write_files(gcs_root, {"file": b"x"})
    gcs.requests_to_throttle = 20

    assert read_files(gcs_root) == {"file": b"x"}


def test_read_continues_after_truncated_response(gcs, gcs_root):
    gcs.objects["data/file"] = random.Random(0).randbytes(2_000_000)
    gcs.responses_to_truncate = 3

    assert read_files(gcs_root) == {"file": gcs.objects["data/file"]}
    assert gcs.responses_to_truncate == 0


def test_error_names_unavailable_credentials():
    url, unused_url = f"az://container-{secrets.token_hex(4)}", f"http://127.0.0.1:{find_free_port()}"
    variables = dict.fromkeys(["STORAGE_ACCOUNT_NAME", "CLIENT_ID", "CLIENT_SECRET", "TENANT_ID"], "test")
    variables |= {"CREDENTIAL_TYPE": "client_secret", "AUTHORITY_HOST": unused_url, "STORAGE_ENDPOINT": unused_url}

    with build_environment("AZURE_", **variables), pytest.raises(PermissionError, match="credentials"):
        get_store(url).list_directory(url)


def test_directory_objects_of_web_console_are_not_files(gcs, gcs_root):
    gcs.objects.update({"data/": b"", "data/day/": b"", "data/day/a": b"x"})

    assert read_files(gcs_root) == {"day/a": b"x"}


def test_key_that_obstore_cannot_address_is_rejected(gcs, gcs_root):
    gcs.objects["data//a"] = b"x"

    with pytest.raises(UsageError, match="empty"):
        read_files(gcs_root)


@pytest.mark.parametrize(("status", "error_type"), [(403, PermissionError), (400, ZmrError), (500, ZmrError)])
def test_error_omits_shared_access_token(status, error_type):
    with serve_files() as server, pytest.raises(error_type, match=f"HTTP {status}") as error_info:
        server.scripted_responses = [(status, {})] * 6
        list_azure_container(server.url)

    assert "sig=sesame" in server.requests[0][0] and "sesame" not in str(error_info.value)


def test_unreachable_server_fails_after_few_attempts():
    with pytest.raises(ZmrError, match=r"6 requests .* the connection failed"):
        list_azure_container(f"http://127.0.0.1:{find_free_port()}")


def test_error_names_missing_account():
    with (
        build_environment("AZURE_", STORAGE_SAS_TOKEN="sig=sesame"),
        pytest.raises(UsageError, match=r"Azure.* settings"),
    ):
        get_store("az://container")


@pytest.mark.services
def test_error_names_missing_container(create_azure_container):
    with pytest.raises(UsageError, match="az://no-such-container does not exist"):
        get_store("az://no-such-container").get_file_info("az://no-such-container/data")
