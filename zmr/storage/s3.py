"""The S3 store. A file is staged as a multipart upload, and committed by completing that upload.

The token of each upload is stored in its staging directory, so that deleting the directory can abort the upload.
"""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched
from typing import IO, Any

from botocore.exceptions import BotoCoreError

from zmr.errors import UsageError
from zmr.storage import base
from zmr.storage.base import FileInfo, Upload, decode_token, make_temporary_path
from zmr.storage.object_store import ObjectStore
from zmr.storage.range_reader import RangeReader, ResponseBody
from zmr.storage.remote import BufferedUpload, iter_upload_parts
from zmr.storage.s3_client import PreconditionError, S3Client, UnsupportedOperationError

_MAX_KEYS_PER_DELETE = 1000
_TOKEN_FILE_SUFFIX = ".upload"


class S3Store(ObjectStore):
    """The objects of one bucket, on S3 or a compatible server."""

    def __init__(self, bucket: str) -> None:
        self._root_url, self._client = f"s3://{bucket}", S3Client(bucket)
        self._has_exclusive_create = False

    def read_file(self, path: str) -> bytes | None:
        """Return the content of `path` with one request, or None if it does not exist."""
        try:
            return self._client.read_object(path, self._get_key(path))
        except FileNotFoundError:
            return None
        except PermissionError:
            if self._find_in_listing(path):
                raise
            return None

    def make_staging_directory(self, path: str, *, parents: bool = False) -> None:
        """Create a staging directory, after verifying once that the server supports exclusive creation."""
        if parents and not self._has_exclusive_create:
            self._verify_exclusive_create(path)
        super().make_staging_directory(path, parents=parents)

    def stage_file(self, path: str, staging_directory: str, *, readable: bool = False) -> Upload:
        """Start a multipart upload. A `readable` file is also copied, because an incomplete upload cannot be read."""
        copy_path = make_temporary_path(staging_directory)
        token_files: dict[str, str] = {}

        def upload_parts(target: str, body: IO[bytes]) -> str:
            upload_id = self.send_request("create_multipart_upload", target)["UploadId"]
            token = base.encode_token(copy_path, target, upload_id)
            token_files[token] = make_temporary_path(staging_directory) + _TOKEN_FILE_SUFFIX
            self._put_file(token_files[token], io.BytesIO(token.encode()))
            for part_number, data in enumerate(iter_upload_parts(body), 1):
                self.send_request("upload_part", target, UploadId=upload_id, PartNumber=part_number, Body=data)
            return token

        def abort_uploads() -> None:
            for token, token_file in token_files.items():
                self._abort_upload(token)
                self._delete_path(token_file)
            self._delete_path(copy_path)

        def send_body(body: IO[bytes]) -> str:
            with self._fence_writes(staging_directory, abort_uploads):
                if readable:
                    self.commit_file(upload_parts(copy_path, body))
                return upload_parts(path, body)

        return BufferedUpload(send_body, abort_uploads)

    def is_staged(self, token: str) -> bool:
        """Return whether the upload of `token` is neither completed nor aborted."""
        return bool(self._list_parts(token))

    def commit_file(self, token: str) -> None:
        """Complete the upload of `token`."""
        _, path, upload_id = decode_token(token)
        if parts := self._list_parts(token):
            upload = {"Parts": parts}
            with suppress(FileNotFoundError):
                self.send_request("complete_multipart_upload", path, UploadId=upload_id, MultipartUpload=upload)

    def delete_if_fenced(self, path: str, staging_directory: str) -> None:
        """Delete `path` on condition of its ETag, which protects a later job's file if this process is paused."""
        file = self.stat_file(path)
        self._check_staging_directory(staging_directory)
        if file:
            try:
                self.send_request("delete_object", path, IfMatch=file.version)
            except FileNotFoundError, PreconditionError:
                self._check_staging_directory(staging_directory)
            except UnsupportedOperationError:
                super().delete_if_fenced(path, staging_directory)

    def send_request(self, operation: str, path: str, **arguments: Any) -> Any:
        """Run a boto3 `operation` on the object at `path`."""
        return self._client.send_request(operation, path, Key=self._get_key(path), **arguments)

    def _head_object(self, path: str) -> FileInfo | None:
        try:
            response = self.send_request("head_object", path)
        except FileNotFoundError:
            return None
        except PermissionError:
            return self._find_in_listing(path)
        return FileInfo(path, response["ContentLength"], response["ETag"])

    def _find_in_listing(self, path: str) -> FileInfo | None:
        """S3 returns 403 for a missing key unless the user may list the entire bucket, but may list that one key."""
        key = self._get_key(path)
        items = self._client.send_request("list_objects_v2", path, Prefix=key, MaxKeys=1).get("Contents", ())
        return next((FileInfo(path, item["Size"], item["ETag"]) for item in items if item["Key"] == key), None)

    def _list_page(self, directory: str, **arguments: Any) -> Any:
        prefix = self._get_key(f"{directory}/")
        return self._client.send_request("list_objects_v2", directory, Prefix=prefix, **arguments)

    def _has_descendants(self, directory: str) -> bool:
        return bool(self._list_page(directory, MaxKeys=1).get("Contents"))

    def _iter_entries(self, directory: str) -> Iterator[FileInfo]:
        return self._iter_listing(directory, Delimiter="/")

    def _iter_descendants(self, directory: str) -> Iterator[FileInfo]:
        return self._iter_listing(directory)

    def _iter_listing(self, directory: str, **arguments: str) -> Iterator[FileInfo]:
        while True:
            page = self._list_page(directory, **arguments)
            for item in page.get("Contents", ()):
                if not item["Key"].endswith("/"):  # Web consoles create such objects to represent directories.
                    yield FileInfo(f"{self._root_url}/{item['Key']}", item["Size"], item["ETag"])
            for item in page.get("CommonPrefixes", ()):
                yield FileInfo(f"{self._root_url}/{item['Prefix'][:-1]}", file_type="directory")
            if not page["IsTruncated"]:
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    def _open_reader(self, path: str) -> RangeReader | None:
        file = self.stat_file(path)
        return file and _S3Reader(self, file)

    def _put_file(self, path: str, body: IO[bytes]) -> None:
        self.send_request("put_object", path, Body=body)

    def _verify_exclusive_create(self, directory: str) -> None:
        """Raise `UsageError` unless the server rejects a second conditional write of one key in `directory`."""
        test_path = make_temporary_path(directory)
        try:
            with suppress(UnsupportedOperationError):
                self._put_if_absent(test_path, b"")
                self._has_exclusive_create = not self._put_if_absent(test_path, b"")
        finally:
            self._delete_path(test_path)
        if not self._has_exclusive_create:
            raise UsageError(
                f"cannot write to {self._root_url}: the server does not enforce If-None-Match on PutObject, "
                "so two jobs could write to one output. Use a server that does, or another store for --output"
            )

    def _put_if_absent(self, path: str, data: bytes) -> bool:
        try:
            self.send_request("put_object", path, Body=data, IfNoneMatch="*")
        except PreconditionError:
            return False
        return True

    def _delete_path(self, path: str) -> None:
        if self._get_key(path):
            with suppress(FileNotFoundError):
                self.send_request("delete_object", path)

    def _delete_objects(self, directory: str, entries: list[FileInfo]) -> None:
        token_files = [entry.path for entry in entries if entry.name.endswith(_TOKEN_FILE_SUFFIX)]
        list(self.map_concurrently(self._abort_recorded_upload, token_files))
        for batch in batched(entries, _MAX_KEYS_PER_DELETE, strict=False):
            keys = [{"Key": self._get_key(entry.path)} for entry in batch]
            self._client.send_request("delete_objects", directory, Delete={"Objects": keys, "Quiet": True})

    def _list_parts(self, token: str) -> list[dict[str, Any]]:
        """Return the parts of an upload, or an empty list once it is completed or aborted."""
        _, path, upload_id = decode_token(token)
        parts: list[dict[str, Any]] = []
        with suppress(FileNotFoundError):
            while True:
                marker = parts[-1]["PartNumber"] if parts else 0
                page = self.send_request("list_parts", path, UploadId=upload_id, PartNumberMarker=marker)
                parts += [{"PartNumber": part["PartNumber"], "ETag": part["ETag"]} for part in page.get("Parts", ())]
                if not page.get("IsTruncated"):
                    return parts
        return []

    def _abort_recorded_upload(self, token_file: str) -> None:
        if token := self.read_file(token_file):
            self._abort_upload(token.decode())

    def _abort_upload(self, token: str) -> None:
        _, path, upload_id = decode_token(token)
        with suppress(FileNotFoundError):
            self.send_request("abort_multipart_upload", path, UploadId=upload_id)


class _S3Reader(RangeReader):
    retryable_errors = (*RangeReader.retryable_errors, BotoCoreError)

    def __init__(self, store: S3Store, file: FileInfo) -> None:
        super().__init__(file)
        self._store = store

    def _request_range(self, start: int, end: int) -> ResponseBody:
        byte_range = f"bytes={start}-{end - 1}"
        try:
            response = self._store.send_request("get_object", self.name, Range=byte_range, IfMatch=self.file.version)
        except (FileNotFoundError, PreconditionError) as error:
            raise base.make_input_changed_error(self.name, is_missing=isinstance(error, FileNotFoundError)) from None
        body: ResponseBody = response["Body"]
        return body
