"""SeaweedFS as an S3 server on loopback, for benchmarks and tests."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

BUCKET = "models"
KEY_ID, SECRET = "loopback", "a/secret+for=loopback"
REGION = "us-east-1"


def find_program() -> str | None:
    """Where `scripts/setup` puts it, or on the PATH."""
    own = Path(__file__).resolve().parents[2] / "build/seaweedfs/bin"
    return shutil.which("weed", path=own) or shutil.which("weed")


def variables(endpoint: str) -> dict[str, str]:
    """What leads any S3 client to that server, and to no other address."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "*",
    }


def client(endpoint: str, **settings: Any) -> Any:
    """boto3's. It is given all that it might otherwise ask a metadata service for."""
    import boto3
    from botocore.config import Config

    config = Config(signature_version="s3v4", defaults_mode="legacy", proxies={}, **settings)
    session = boto3.Session(KEY_ID, SECRET, region_name=REGION)
    return session.client("s3", endpoint_url=endpoint, config=config)


def upload(endpoint: str, path: Path, key: str) -> None:
    from boto3.s3.transfer import TransferConfig

    threads = 16
    config = TransferConfig(max_concurrency=threads, preferred_transfer_client="classic")
    s3 = client(endpoint, max_pool_connections=threads)
    s3.upload_file(str(path), BUCKET, key, Config=config)


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def _await_bucket(endpoint: str, server: subprocess.Popen[bytes], log: Path) -> None:
    from botocore.exceptions import BotoCoreError, ClientError

    s3 = client(endpoint, retries={"total_max_attempts": 1}, read_timeout=30)
    deadline = time.monotonic() + 80
    while server.poll() is None and time.monotonic() < deadline:
        try:
            if not s3.list_buckets().get("Buckets"):
                s3.create_bucket(Bucket=BUCKET)
            s3.put_object(Bucket=BUCKET, Key="ready", Body=b"!")
            return
        except (BotoCoreError, ClientError):
            time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")


@contextmanager
def serve(program: str, folder: Path) -> Iterator[str]:
    """Gives the endpoint of a server that checks signatures, and has the empty `BUCKET`."""
    keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
    identity = {"name": "owner", "credentials": keys, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [program, "-logtostderr", "server", "-s3", "-dir=.", "-s3.config=s3.json"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.peers=none", "-s3.port.iceberg=0", "-volume.minFreeSpace=0"]
    command += ["-volume.max=32", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    if setpriv := shutil.which("setpriv"):  # So that it ends even if this process is killed.
        command = [setpriv, "--pdeathsig=KILL", *command]
    endpoint, log = f"http://127.0.0.1:{ports['s3.port']}", folder / "log"
    environment = {"HOME": str(folder), "TMPDIR": str(folder), "AWS_EC2_METADATA_DISABLED": "true"}
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        ) as weed,
    ):
        try:
            _await_bucket(endpoint, weed, log)
            yield endpoint
        finally:
            weed.kill()
            for part in parts:  # No flag moves these.
                name = f"seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock"
                Path("/tmp", name).unlink(missing_ok=True)
