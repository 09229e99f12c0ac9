"""A real S3 server on loopback: SeaweedFS. Tests take the fixture `s3`.

Each module that imports the fixtures starts a server of its own, whose first write waits about 15 s.
"""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import tensorstore

from gpuclassify.storage.location import kvstore, locate

KEY, SECRET, BUCKET = "test-key", "test-secret-4f1c", "bucket"
START_SECONDS = 90


class Seaweed:
    """It keeps its ports and its objects over `stop` and `start`."""

    def __init__(self, folder):
        self.folder, self.process = folder, None
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        with ExitStack() as held:
            self.ports = {
                name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names
            }
        keys = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [keys]}))
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        options = {
            **self.ports,
            **{"dir": ".", "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"},
            **{"master.peers": "none", "master.volumeSizeLimitMB": 1024, "volume.max": 32, "volume.minFreeSpace": 0},
            **{"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0},
            **{"s3.localSocket": "s3.sock", "filer.localSocket": "filer.sock"},
        }
        command = [shutil.which("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
        with (self.folder / "log").open("ab") as log:
            environment = {"HOME": str(self.folder), "TMPDIR": str(self.folder)}
            environment["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        deadline = time.monotonic() + START_SECONDS
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                pytest.fail(f"weed did not start:\n{(self.folder / 'log').read_text()[-2000:]}")
            time.sleep(0.1)

    def _is_ready(self):
        """Whether it answers, and can store a file. That also makes the bucket."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        put = f"http://127.0.0.1:{self.ports['filer.port']}/buckets/{BUCKET}/ready"
        with suppress(OSError):
            direct.open(f"{self.environment['AWS_ENDPOINT_URL']}/status", timeout=5).close()
            direct.open(urllib.request.Request(put, b"ready", method="PUT"), timeout=20).close()
            return True
        return False

    def stop(self):
        self.process.kill()
        self.process.wait()
        for port in self.ports.values():  # These have no option.
            for socket_file in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                socket_file.unlink()

    def upload(self, folder, name):
        """Copy a folder into the bucket, and return its URL."""
        url = f"s3://{BUCKET}/{name}"
        store = tensorstore.KvStore.open(kvstore(locate(url))).result()
        files = [file for file in folder.rglob("*") if file.is_file()]
        for write in [store.write(file.relative_to(folder).as_posix(), file.read_bytes()) for file in files]:
            write.result()
        return url


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    if not shutil.which("weed"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SeaweedFS's `weed` is not on PATH")
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    server.start()
    yield server
    server.stop()


@pytest.fixture
def s3(seaweed, monkeypatch):
    """The server, with its keys and its endpoint as the only ones in the environment."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in seaweed.environment.items():
        monkeypatch.setenv(name, value)
    return seaweed
