"""Real storage servers for tests, with telemetry, update checks and cloud metadata look-ups off."""

import base64
import hmac
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from email.utils import formatdate
from pathlib import Path

import pytest
import urllib3

from tests.support.cluster import find_free_port, wait_until

SERVICES_DIRECTORY = Path(__file__).parents[2] / ".venv-services"
SERVICE_BIN_DIRECTORY = SERVICES_DIRECTORY / "bin"
MINIO_2024 = SERVICES_DIRECTORY / "minio-2024/bin/minio"
S3_KEY, S3_SECRET = "test-access-key", "test-secret-key"
AZURE_ACCOUNT, AZURE_KEY = "testaccount", base64.b64encode(b"test-account-key").decode()
_GARAGE_KEY, _GARAGE_SECRET = "GK" + "0" * 24, "1" * 64


def try_request(url, method="GET", **options):
    """Return the body of a successful response, or None."""
    with suppress(urllib3.exceptions.HTTPError):
        response = urllib3.request(method, url, retries=False, timeout=2, **options)
        if response.status < 300:
            return response.data or b" "
    return None


@contextmanager
def run_server(program, *arguments, directory, prefix=(), env=None):
    assert (SERVICE_BIN_DIRECTORY / program).exists(), "run scripts/install-services first"
    directory.mkdir(parents=True, exist_ok=True)
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(directory),
        "AWS_EC2_METADATA_DISABLED": "true",
        **(env or {}),
    }
    with open(directory / "log", "ab") as log_file:
        command = [*prefix, SERVICE_BIN_DIRECTORY / program, *arguments]
        process = subprocess.Popen(command, cwd=directory, env=environment, stdout=log_file, stderr=log_file)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def build_environment(prefix, **variables):
    """Replace all variables that start with `prefix`, so that no test uses the developer's own account."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(prefix)]:
            patch.delenv(name)
        for name, value in variables.items():
            patch.setenv(prefix + name, value)
        yield


def build_s3_environment(endpoint, key=S3_KEY, secret=S3_SECRET):
    return build_environment(
        "AWS_",
        EC2_METADATA_DISABLED="true",
        ENDPOINT_URL=endpoint,
        ACCESS_KEY_ID=key,
        SECRET_ACCESS_KEY=secret,
        DEFAULT_REGION="us-east-1",
        CONFIG_FILE=os.devnull,
        SHARED_CREDENTIALS_FILE=os.devnull,
    )


@contextmanager
def run_garage(directory, bucket):
    """Run a Garage server with one `bucket`, and point the S3 variables at it."""
    program, address = SERVICES_DIRECTORY / "garage/bin/garage", f"127.0.0.1:{find_free_port()}"
    rpc_address, config = f"127.0.0.1:{find_free_port()}", directory / "garage.toml"
    config.write_text(
        f'metadata_dir = "{directory}/metadata"\ndata_dir = "{directory}/data"\nreplication_factor = 1\n'
        f'db_engine = "sqlite"\nrpc_bind_addr = "{rpc_address}"\nrpc_public_addr = "{rpc_address}"\n'
        f'rpc_secret = "{"2" * 64}"\n[s3_api]\ns3_region = "us-east-1"\napi_bind_addr = "{address}"\n'
    )

    def run_command(*arguments, check=True):
        return subprocess.run([program, "-c", config, *arguments], capture_output=True, text=True, check=check)

    with run_server(program, "-c", config, "server", directory=directory):
        wait_until(lambda: run_command("status", check=False).returncode == 0, "Garage")
        run_command("layout", "assign", "-z", "zone", "-c", "1G", run_command("node", "id", "-q").stdout[:16])
        run_command("layout", "apply", "--version", "1")
        run_command("bucket", "create", bucket)
        run_command("key", "import", "--yes", _GARAGE_KEY, _GARAGE_SECRET)
        run_command("bucket", "allow", "--read", "--write", "--key", _GARAGE_KEY, bucket)
        with build_s3_environment(f"http://{address}", _GARAGE_KEY, _GARAGE_SECRET):
            yield


@contextmanager
def run_azurite(directory):
    """Run Azurite's blob service, point the Azure variables at it, and yield a function that creates a container."""
    port = find_free_port()
    endpoint = f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
    options = "--disableTelemetry", "--inMemoryPersistence", "--silent", "--skipApiVersionCheck"

    def create_container(name):
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        resource = f"/{AZURE_ACCOUNT}/{AZURE_ACCOUNT}/{name}\nrestype:container"
        signed_text = "PUT" + "\n" * 12 + "".join(f"{key}:{value}\n" for key, value in headers.items()) + resource
        signature = base64.b64encode(hmac.digest(base64.b64decode(AZURE_KEY), signed_text.encode(), "sha256")).decode()
        headers["Authorization"] = f"SharedKey {AZURE_ACCOUNT}:{signature}"
        return try_request(f"{endpoint}/{name}?restype=container", "PUT", headers=headers)

    with (
        run_server(
            SERVICES_DIRECTORY / "azurite/node_modules/.bin/azurite-blob",
            *("--blobHost", "127.0.0.1", "--blobPort", str(port), *options),
            directory=directory,
            env={"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"},
        ),
        build_environment(
            "AZURE_", STORAGE_ACCOUNT_NAME=AZURE_ACCOUNT, STORAGE_ACCOUNT_KEY=AZURE_KEY, STORAGE_ENDPOINT=endpoint
        ),
    ):
        wait_until(lambda: create_container(f"startup-{secrets.token_hex(4)}"), "Azurite")
        yield create_container


@contextmanager
def run_minio(directory, program="minio"):
    """Run a MinIO server, and yield its URL."""
    address = f"127.0.0.1:{find_free_port()}"
    env = {
        "MINIO_UPDATE": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_ROOT_USER": S3_KEY,
        "MINIO_ROOT_PASSWORD": S3_SECRET,
    }
    with run_server(program, "server", "--quiet", "--address", address, "data", directory=directory, env=env):
        wait_until(lambda: try_request(f"http://{address}/minio/health/cluster"), "MinIO")
        yield f"http://{address}"


class Seaweed(ExitStack):
    """A SeaweedFS cluster: a master and a filer on one address, and volume servers on any address."""

    def __init__(self, directory, address="127.0.0.1", prefix=(), env=None):
        super().__init__()
        self.directory, self.address, self.prefix, self.env = directory, address, prefix, env
        self.master, self.filer = f"{address}:{find_free_port()}", f"{address}:{find_free_port()}"
        self.servers = []
        self.url = f"seaweed://{self.filer}"

    def start_master(self, replication="000"):
        options = "-telemetry=false", "-peers=none", "-mdir=.", "-volumeSizeLimitMB=500"
        self._start_server("master", self.master, self.prefix, *options, f"-defaultReplication={replication}")

    def start_volume_server(self, address, rack, prefix=()):
        options = f"-master={self.master}", f"-rack={rack}", "-dir=.", "-max=100", "-minFreeSpace=100MiB"
        return self._start_server("volume", f"{address}:{find_free_port()}", prefix, *options)

    def start_filer(self, chunk_mb):
        options = f"-master={self.master}", f"-maxMB={chunk_mb}", "-defaultStoreDir=.", "-localSocket=filer.sock"
        self._start_server("filer", self.filer, self.prefix, *options)

    def _start_server(self, role, server, prefix, *options):
        self.servers.append(server)
        host, port = server.split(":")
        address_flags = f"-ip={host}", f"-ip.bind={host}", f"-port={port}"
        directory = self.directory / f"{role}-{host}-{port}"
        return self.enter_context(
            run_server("weed", role, *address_flags, *options, directory=directory, prefix=prefix, env=self.env)
        )


@contextmanager
def run_seaweed(directory, racks=(("127.0.0.1", "rack0"),), replication="000", env=None):
    """Yield a SeaweedFS cluster on loopback, with `volume_servers` by address."""
    with Seaweed(directory, env=env) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ZMR_SEAWEED_MASTER", cluster.master)
        cluster.start_master(replication)
        wait_until(lambda: try_request(f"http://{cluster.master}/dir/status"), "the master")
        cluster.volume_servers = {address: cluster.start_volume_server(address, rack) for address, rack in racks}
        cluster.start_filer(chunk_mb=1)
        wait_until(
            lambda: (try_request(f"http://{cluster.master}/dir/status") or b"").count(b'"Url"') == len(racks), "volumes"
        )
        # Create one volume explicitly. By default a new master creates several, and waits 15 s after the first.
        wait_until(lambda: try_request(f"http://{cluster.master}/vol/grow?count=1"), "a writable volume")
        wait_until(lambda: try_request(f"http://{cluster.filer}/healthz"), "the filer")
        yield cluster
