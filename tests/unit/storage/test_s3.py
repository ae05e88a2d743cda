"""The S3 store, against two versions of MinIO and Garage."""

import json
import logging
import os
import secrets

import boto3
import pytest

import zmr
from tests.support import storage_servers
from tests.support.commit_driver import JobDriver, list_input_names
from tests.support.store_fixtures import read_files, write_files
from zmr.errors import UsageError
from zmr.storage import get_store
from zmr.storage.base import FileInfo
from zmr.storage.s3_client import S3Client

pytestmark = pytest.mark.services

READ_ACTIONS = ["s3:GetObject"]
WRITE_ACTIONS = [
    *READ_ACTIONS,
    "s3:PutObject",
    "s3:DeleteObject",
    "s3:AbortMultipartUpload",
    "s3:ListMultipartUploadParts",
]


def copy_lines(input_path, output_path, **options):
    zmr.run(zmr.Job(reducers=0), input=input_path, output=output_path, sequential=True, **options)
    return list(zmr.read(output_path))


def create_bucket(client, objects):
    bucket = f"bucket-{secrets.token_hex(4)}"
    client.create_bucket(Bucket=bucket)
    for key, data in objects.items():
        client.put_object(Bucket=bucket, Key=key, Body=data)
    return bucket


def format_profile(name, bucket, actions, *, may_list):
    """Return a credentials file section whose keys allow only `actions`, on `team/*` in `bucket`."""
    statements = [{"Effect": "Allow", "Action": actions, "Resource": f"arn:aws:s3:::{bucket}/team/*"}]
    if may_list:
        listing = {"Effect": "Allow", "Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{bucket}"}
        statements.append(listing | {"Condition": {"StringLike": {"s3:prefix": "team/*"}}})
    policy = json.dumps({"Version": "2012-10-17", "Statement": statements})
    sts_client = boto3.Session().client("sts", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    response = sts_client.assume_role(RoleArn="arn:aws:iam::0:role/unused", RoleSessionName=name, Policy=policy)
    keys = response["Credentials"]
    return (
        f"[{name}]\naws_access_key_id={keys['AccessKeyId']}\naws_secret_access_key={keys['SecretAccessKey']}\n"
        f"aws_session_token={keys['SessionToken']}\n"
    )


def test_deleting_staging_directory_aborts_uncommitted_uploads(s3_root, s3_client):
    store, staging_directory = get_store(s3_root), f"{s3_root}/_temporary"
    store.make_staging_directory(staging_directory, parents=True)
    tokens = [store.stage_file(f"{s3_root}/part", staging_directory).finish_upload() for _ in range(3)]

    def list_pending_uploads():
        return s3_client.list_multipart_uploads(Bucket=s3_root.split("/")[2], Prefix="data/part").get("Uploads", [])

    store.commit_file(tokens[0])
    assert len(list_pending_uploads()) == 2
    store.delete_entry(FileInfo(staging_directory, file_type="directory"))
    assert list_pending_uploads() == []


def test_error_names_missing_bucket(s3_client):
    with pytest.raises(UsageError, match="s3://no-such-bucket does not exist"):
        get_store("s3://no-such-bucket").get_file_info("s3://no-such-bucket/data")


def test_invalid_credentials_raise_permission_error_without_being_logged(s3_root, monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "invalid-secret")
    caplog.set_level(logging.DEBUG)

    with pytest.raises(PermissionError) as error_info:
        write_files(s3_root, {"file": b"x"})

    error_and_log_text = f"{error_info.value} {caplog.text}"
    assert "invalid-secret" not in error_and_log_text
    assert storage_servers.S3_KEY not in error_and_log_text


def test_error_names_missing_credentials(s3_root, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    with pytest.raises(PermissionError, match="no S3 credentials"):
        get_store(s3_root).list_directory(s3_root)


@pytest.mark.parametrize("has_credentials", [False, True])
def test_public_bucket_is_read_anonymously(s3_client, tmp_path, monkeypatch, has_credentials):
    bucket = create_bucket(s3_client, {"part-00000.txt": b"public\n"})
    statement = {"Effect": "Allow", "Principal": "*", "Action": READ_ACTIONS, "Resource": f"arn:aws:s3:::{bucket}/*"}
    s3_client.put_bucket_policy(Bucket=bucket, Policy=json.dumps({"Version": "2012-10-17", "Statement": [statement]}))
    if has_credentials:
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key-of-another-service")
        monkeypatch.setenv("ZMR_S3_PROFILES", f"{bucket}=anonymous")
    else:
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    assert copy_lines(f"s3://{bucket}/part-00000.txt", tmp_path / "out") == ["public"]


@pytest.mark.parametrize(
    ("input_key", "output_key", "may_list_input"),
    [("team", "team", True), ("team/*.txt", "team/out", True), ("team/{a,b}.txt", "team/out", False)],
)
def test_documented_actions_on_one_prefix_suffice_with_profile_for_each_bucket(
    s3_client, tmp_path, monkeypatch, input_key, output_key, may_list_input
):
    source, target = create_bucket(s3_client, {"team/a.txt": b"a\n", "team/b.txt": b""}), create_bucket(s3_client, {})
    profiles = format_profile("reader", source, READ_ACTIONS, may_list=may_list_input)
    (tmp_path / "credentials").write_text(profiles + format_profile("writer", target, WRITE_ACTIONS, may_list=True))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("ZMR_S3_PROFILES", f"{source}=reader, {target}=writer")

    for _ in range(2):
        assert copy_lines(f"s3a://{source}/{input_key}", f"s3://{target}/{output_key}", overwrite=True) == ["a"]
    with pytest.raises(PermissionError):
        write_files(f"s3://{source}/team", {"file": b"x"})


def test_job_succeeds_on_server_that_requires_content_md5(tmp_path):
    with (
        storage_servers.run_minio(tmp_path / "minio", storage_servers.MINIO_2024) as endpoint,
        storage_servers.build_s3_environment(endpoint),
    ):
        root = f"s3://{create_bucket(boto3.Session().client('s3'), {'in': b'line\n'})}"

        assert copy_lines(f"{root}/in", f"{root}/out") == ["line"]
        assert read_files(f"{root}/out").keys() == {"_SUCCESS", "part-00000.jsonl"}


def test_garage_serves_keys_with_empty_components_and_is_rejected_as_output(tmp_path):
    keys = ["/first", "logs//a", "logs//day//b", "logs/c"]
    with storage_servers.run_garage(tmp_path, "garage-bucket"):
        client = boto3.Session().client("s3")
        for key in keys:
            client.put_object(Bucket="garage-bucket", Key=key, Body=key.encode())

        assert copy_lines("s3://garage-bucket", tmp_path / "out") == keys
        assert list_input_names("s3://garage-bucket", "logs//*") == keys[1:3]
        with pytest.raises(UsageError, match="If-None-Match"):
            JobDriver("s3://garage-bucket/logs", "s3://garage-bucket/out").plan_stage()


def test_control_files_need_few_requests(s3_root, monkeypatch):
    store, directory, operations = get_store(s3_root), f"{s3_root}/_temporary", []
    store.make_staging_directory(directory, parents=True)
    call_with_retries = S3Client._call_with_retries

    def record_operation(client, operation, *arguments):
        operations.append(operation)
        return call_with_retries(client, operation, *arguments)

    monkeypatch.setattr(S3Client, "_call_with_retries", record_operation)
    store.create_exclusive(f"{directory}/first", b"1")
    store.write_file(f"{directory}/second", b"2", directory)

    assert store.read_file(f"{directory}/second") == b"2"
    assert operations == ["put_object", "head_object", "put_object", "head_object", "get_object"]
