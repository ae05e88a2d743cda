"""Requests to one S3 bucket: its credentials, retries, and errors that reveal no key."""

import base64
import errno
import hashlib
import logging
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import botocore
import botocore.session
from botocore import exceptions
from botocore.config import Config

from zmr.errors import UsageError, ZmrError
from zmr.storage.base import describe_user_and_host
from zmr.storage.http import BUSY_STATUSES, CONNECT_TIMEOUT_SECONDS, MAX_CONNECTIONS, READ_TIMEOUT_SECONDS
from zmr.storage.retry import RetryableError, ServerBusyError, call_with_retries

_PROFILES_VARIABLE = "ZMR_S3_PROFILES"
_REQUESTER_PAYS_VARIABLE = "ZMR_S3_REQUESTER_PAYS"
_ANONYMOUS_PROFILE = "anonymous"
_BUSY_CODES = ("SlowDown", "RequestTimeout", "InternalError", "Throttling", "ThrottlingException")
_LOST_CONNECTION_ERRORS = (exceptions.HTTPClientError, exceptions.IncompleteReadError)
_CLIENT_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": 1},  # Its retries have no time budget and report no progress.
    connect_timeout=CONNECT_TIMEOUT_SECONDS,
    read_timeout=2 * READ_TIMEOUT_SECONDS,  # Completing a large upload can take long.
    max_pool_connections=MAX_CONNECTIONS,
    # Many servers other than Amazon's reject the newer checksums.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)


class PreconditionError(ZmrError):
    """The condition of a conditional request is false."""


class UnsupportedOperationError(ZmrError):
    """The server does not implement the operation."""


class S3Client:
    """A botocore client with the settings of one bucket."""

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        logging.getLogger("botocore").setLevel(logging.INFO)  # Its debug messages contain keys and tokens.
        profile = _find_profile(bucket)
        try:
            session = botocore.session.Session(profile=None if profile == _ANONYMOUS_PROFILE else profile)
            self._is_anonymous = profile == _ANONYMOUS_PROFILE or not session.get_credentials()
            config = _CLIENT_CONFIG.merge(Config(signature_version=botocore.UNSIGNED if self._is_anonymous else None))
            self._max_attempts = session.get_config_variable("max_attempts")
            self._client = session.create_client("s3", config=config)
        except (exceptions.BotoCoreError, ValueError) as error:
            cause = type(error).__name__
            raise UsageError(f"the S3 settings of {describe_user_and_host()} are invalid: {cause}") from None
        self._client.meta.events.register("before-sign.s3.DeleteObjects", _add_content_md5)
        if bucket in _split_variable(_REQUESTER_PAYS_VARIABLE):
            self._client.meta.events.register("before-sign.s3", _add_request_payer)
        self._server_name = urlsplit(self._client.meta.endpoint_url).netloc.rpartition("@")[2]

    def send_request(self, operation: str, path: str, **arguments: Any) -> Any:
        """Run a boto3 `operation` with retries. `path` is for error messages."""

        def send_once() -> Any:
            if hasattr(arguments.get("Body"), "seek"):
                arguments["Body"].seek(0)
            response = getattr(self._client, operation)(Bucket=self._bucket, **arguments)
            if errors := response.get("Errors"):  # DeleteObjects reports a failure for each key, with HTTP 200.
                raise self._convert_error(operation, f"s3://{self._bucket}/{errors[0]['Key']}", errors[0]["Code"], 200)
            return response

        return self._call_with_retries(operation, path, send_once)

    def read_object(self, path: str, key: str) -> bytes:
        """Return the content of the object `key`. `path` is for error messages."""
        return self._call_with_retries(
            "get_object", path, lambda: bytes(self._client.get_object(Bucket=self._bucket, Key=key)["Body"].read())
        )

    def _call_with_retries[T](self, operation: str, path: str, function: Callable[[], T]) -> T:
        def call_once() -> T:
            try:
                return function()
            except exceptions.ClientError as error:
                status = error.response["ResponseMetadata"].get("HTTPStatusCode", 0)
                raise self._convert_error(operation, path, error.response["Error"].get("Code"), status) from None
            except _LOST_CONNECTION_ERRORS as error:
                raise ServerBusyError(type(error).__name__) from None
            except exceptions.ConnectionError as error:
                raise RetryableError(type(error).__name__) from None
            except exceptions.BotoCoreError as error:
                request = f"a request by {describe_user_and_host()} to {self._server_name} for {path}"
                raise ZmrError(f"{request} failed: {type(error).__name__}") from None

        return call_with_retries(self._server_name, path, call_once, self._max_attempts)

    def _convert_error(self, operation: str, path: str, error_code: str, status: int) -> Exception:
        """Use only the error code, because a server's message may quote a key."""
        message = f"S3 returned {error_code}"
        if error_code == "NoSuchBucket":
            return UsageError(f"the bucket s3://{self._bucket} does not exist")
        if status == 404:
            return FileNotFoundError(path)
        if status in (401, 403):
            if self._is_anonymous:
                message += ", and no S3 credentials were found"
            return PermissionError(errno.EACCES, message, path)
        if status in BUSY_STATUSES or error_code in _BUSY_CODES:
            return ServerBusyError(message)
        error_types = {409: PreconditionError, 412: PreconditionError, 501: UnsupportedOperationError}
        if status >= 500 and status not in error_types:
            return RetryableError(message)
        return error_types.get(status, ZmrError)(f"{message} for {operation} on {path}")


def _split_variable(name: str) -> list[str]:
    return [item.strip() for item in os.environ.get(name, "").split(",") if item.strip()]


def _find_profile(bucket: str) -> str | None:
    for item in _split_variable(_PROFILES_VARIABLE):
        name, _, profile = map(str.strip, item.partition("="))
        if not profile:
            raise UsageError(f"{_PROFILES_VARIABLE} takes BUCKET=PROFILE entries, with commas between them")
        if name == bucket:
            return profile
    return None


def _add_content_md5(request: Any, **_: object) -> None:
    """Servers from before 2025 require this header on DeleteObjects, and botocore sends only a newer checksum."""
    del request.headers["Content-MD5"]
    digest = hashlib.md5(request.body, usedforsecurity=False).digest()
    request.headers["Content-MD5"] = base64.b64encode(digest).decode()


def _add_request_payer(request: Any, **_: object) -> None:
    del request.headers["x-amz-request-payer"]
    request.headers["x-amz-request-payer"] = "requester"
