"""A camera, a daemon on a small disk and a server, and the faults that can befall them."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

from benchmarks.network import run
from tests.daemons import DaemonProcess
from tests.servers import ServerProcess
from tests.soak.witness import NumberedCamera, model_versions

STALL_TIMEOUT_S = 4
# More than the server and the daemon's cache keep, so that each swap is a download and may strand frames.
_VERSIONS = 5
# A file then takes seconds, with a full window, and the live camera still fits.
_LINK_BITS_PER_S = 200_000


class Rig:
    """In the device's namespace. Each fault is a context, and several may hold at once, on threads."""

    def __init__(self, folder, network, disk_mb, stack):
        self._folder, self._network, self._disk = folder, network, folder / "disk"
        self.versions = model_versions(folder / "versions", _VERSIONS)
        self._digests = itertools.cycle(self.versions)
        self._model = folder / "models/squares"
        self._model.mkdir(parents=True)
        (self._model / "default").write_text("current")
        self._install_next_version()
        self._disk.mkdir()
        run(f"mount -t tmpfs -o size={disk_mb}m none {self._disk}")
        stack.callback(run, f"umount --lazy {self._disk}")
        network.shape(_LINK_BITS_PER_S)
        options = "--insecure --runtime onnxruntime --workers 2 --threads 1 --keep-versions 1".split()
        server = ServerProcess(
            self._model.parent, *options, log=folder / "server.log", prefix=network.in_cloud
        )
        server.address = f"{network.cloud_host}:0"
        self.server = stack.enter_context(server)
        self.camera = stack.enter_context(NumberedCamera())
        self._live = {"live": {"source": self.camera.url, "stall_timeout_s": STALL_TIMEOUT_S}}
        self.sink = self._disk / "detections.jsonl"
        self.daemon = DaemonProcess(
            folder / "daemon",
            server.address,
            self._live,
            state_dir=self._disk / "state",
            sinks=[{"type": "jsonl", "path": self.sink, "rotate_mb": disk_mb * 2}],
            model_check_s=2,
        )
        stack.callback(self._keep_daemon_log)
        stack.enter_context(self.daemon)
        # The daemon's last status before each kill -9, with the time as "at".
        self.last_words = []
        self._daemon_lock, self._server_lock = threading.Lock(), threading.Lock()
        self.faults = {
            "daemon": self._daemon_killed,
            "server": self._server_killed,
            "worker": lambda: self._workers_killed(1),
            "all workers": lambda: self._workers_killed(2),
            "partition": self._partitioned,
            "camera": self._camera_frozen,
            "disk": self._disk_full,
            "swap": self._swapped,
        }

    def status(self):
        assert self.daemon.process.poll() is None, f"the daemon has ended:\n{self.daemon.log}"
        return json.loads(self.daemon.get("status.json")) | {"at": time.time()}

    def play(self, clip):
        with self._daemon_lock:
            self.daemon.configure(self._live | {"file": clip})
            self.daemon.reload()

    def workers(self):
        """Their process ids, from the oldest."""
        tasks = Path(f"/proc/{self.server.process.pid}/task")
        return [int(pid) for pid in (tasks / tasks.parent.name / "children").read_text().split()]

    def offer_all_versions(self):
        """What an operator does about stranded frames."""
        for digest, (path, _) in self.versions.items():
            if not (copy := self._model / f"{digest[:8]}.splitwire").exists():
                shutil.copy(path, copy)

    def withdraw_old_versions(self):
        for digest in self.versions:
            (self._model / f"{digest[:8]}.splitwire").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _daemon_killed(self):
        with self._daemon_lock:
            self.last_words.append(self.status())
            self.daemon.kill()
            self._keep_daemon_log()
            yield
            self.daemon.start()

    @contextlib.contextmanager
    def _server_killed(self):
        with self._server_lock:
            self.server.kill()
            yield
            self.server.start()

    @contextlib.contextmanager
    def _workers_killed(self, count):
        with self._server_lock:
            for pid in self.workers()[-count:]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        yield

    @contextlib.contextmanager
    def _partitioned(self):
        self._network.drop_everything(True)
        yield
        self._network.drop_everything(False)

    @contextlib.contextmanager
    def _camera_frozen(self):
        self.camera.freeze()
        yield
        self.camera.thaw()

    @contextlib.contextmanager
    def _disk_full(self):
        with (filler := self._disk / "filler").open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        yield
        filler.unlink()

    @contextlib.contextmanager
    def _swapped(self):
        self._install_next_version()
        yield

    def _install_next_version(self):
        self.digest = next(self._digests)
        shutil.copy(self.versions[self.digest][0], partial := self._model / ".partial")
        partial.replace(self._model / "current.splitwire")

    def _keep_daemon_log(self):
        with (self._folder / "daemon.log").open("a") as log:
            log.write(self.daemon.log)
