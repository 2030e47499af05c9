"""A real S3 server, SeaweedFS, on loopback: a class, and the `s3` fixture."""

import atexit
import contextlib
import functools
import json
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

HOST = "127.0.0.1"
BUCKET = "bucket"
KEY, SECRET = "made-up-key", "made-up-secret"
SERVICES = ("master", "volume", "filer", "s3")


def find_program():
    """The path of `weed`, or None."""
    tools = Path(__file__).parents[2] / ".tools" / "seaweedfs" / "bin"
    return shutil.which("weed") or shutil.which("weed", path=tools)


class S3Server:
    """`with S3Server() as s3:` starts a server and points this process and its children at it."""

    def __init__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="s3-"))
        self._process = None
        flags = [f"-{service}.port{kind}" for service in SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(flags, _free_ports(len(flags)), strict=True))
        self.endpoint = f"http://{HOST}:{self._ports['-s3.port']}"
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (self._folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def url(self, name="run"):
        """A URL under which nothing lies yet."""
        return f"s3://{BUCKET}/{uuid.uuid4().hex[:8]}/{name}"

    def start(self):
        """Starts the server unless it is running, and returns once it stores objects.

        That takes 15 seconds, for which SeaweedFS idles, waiting for further volumes.
        """
        if self._process:
            return
        command = [
            find_program(),
            "server",
            "-s3",
            f"-dir={self._folder}",
            f"-ip={HOST}",
            f"-ip.bind={HOST}",
            *(f"{flag}={port}" for flag, port in self._ports.items()),
            "-master.telemetry=false",
            "-master.peers=none",
            "-master.volumeSizeLimitMB=1024",
            "-volume.max=100",
            "-s3.port.iceberg=0",
            f"-s3.config={self._folder / 's3.json'}",
            f"-s3.localSocket={self._folder / 's3.sock'}",
            f"-filer.localSocket={self._folder / 'filer.sock'}",
        ]
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(
                command, cwd=self._folder, stdout=log, stderr=log, env=os.environ | self.environment
            )
        try:
            self._wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Kills the server, as a failure would. Its data stays for the next `start`."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def close(self):
        self.stop()
        shutil.rmtree(self._folder, ignore_errors=True)
        for service in SERVICES:  # no flag moves these
            port = self._ports[f"-{service}.port.grpc"]
            Path(f"/tmp/seaweedfs-{service}-grpc-{port}.sock").unlink(missing_ok=True)

    @contextlib.contextmanager
    def in_environment(self):
        """Makes `s3://` URLs mean this server."""
        import s3fs

        names = {*self.environment, *(name for name in os.environ if name.startswith("AWS_"))}
        before = {name: os.environ.pop(name) for name in names if name in os.environ}
        os.environ.update(self.environment)
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield self
        finally:
            for name in self.environment:
                os.environ.pop(name, None)
            os.environ.update(before)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            stack.enter_context(self.in_environment())
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def _wait_until_ready(self):
        import botocore.config
        import botocore.exceptions
        import botocore.session

        client = botocore.session.get_session().create_client(
            "s3",
            endpoint_url=self.endpoint,
            region_name="us-east-1",
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"max_attempts": 0}, proxies={}),
        )
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline and self._process.poll() is None:
            with contextlib.suppress(
                botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
            ):
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                for _ in range(2):  # a new server takes one object before it starts waiting
                    client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(4096))
                client.get_object(Bucket=BUCKET, Key="ready")["Body"].read()
                return
            time.sleep(0.1)
        log = (self._folder / "log").read_text(errors="replace")
        raise RuntimeError(f"SeaweedFS did not start:\n{log[-2000:]}")


def _free_ports(count):
    """Ports below the ephemeral range, so that no client takes one while the server is stopped."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(20000, 32000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            ports.add(port)
    return ports


@functools.cache
def _shared_server():
    server = S3Server()
    atexit.register(server.close)
    return server


with contextlib.suppress(ImportError):  # benchmarks run without pytest
    import pytest

    @pytest.fixture
    def s3():
        """The running server, which all tests of one process share."""
        if not find_program():
            pytest.skip("SeaweedFS is not installed: no `weed` on PATH or in .tools/seaweedfs/bin")
        pytest.importorskip("s3fs")
        with _shared_server().in_environment() as server:
            server.start()
            yield server
