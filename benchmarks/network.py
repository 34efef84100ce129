"""A device and a cloud in network namespaces, and servers in that cloud. It needs root."""

import contextlib
import os
import subprocess
import sys


def run(command):
    subprocess.run(command.split(), check=True)


class Network:
    """The device and the cloud are namespaces of their own, with a third between them that shapes and drops.

    On the device's own interface, TCP would hear of each drop at once, which no real link tells it.
    """

    device_host, cloud_host = "198.18.0.1", "198.18.0.2"

    def __init__(self, names=None):
        self.names = names or [f"splitwire-{os.getpid()}-{role}" for role in ("device", "router", "cloud")]
        self.device, self.router, self.cloud = self.names
        self.in_router, self.in_cloud = (["ip", "netns", "exec", name] for name in self.names[1:])

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for name in self.names:
                run(f"ip netns add {name}")
                stack.callback(run, f"ip netns delete {name}")
                run(f"ip -n {name} link set lo up")
            run(f"ip -n {self.router} link add bridge type bridge")
            run(f"ip -n {self.router} link set bridge up")
            for name, port, address in (
                (self.device, "to-device", self.device_host),
                (self.cloud, "to-cloud", self.cloud_host),
            ):
                run(f"ip -n {name} link add wire gso_max_segs 1 type veth peer {port} netns {self.router}")
                run(f"ip -n {self.router} link set {port} master bridge up")
                run(f"ip -n {name} address add {address}/30 dev wire")
                run(f"ip -n {name} link set wire up")
            self._removal = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._removal.close()

    def rerun_on_device(self, module):
        """Makes the namespaces, and runs this command in the device's with `--inside` and their names."""
        with self:
            command = [sys.executable, "-m", module, *sys.argv[1:], "--inside", *self.names]
            return subprocess.run(["ip", "netns", "exec", self.device, *command], check=False).returncode

    # By default two seconds of buffer, as on LTE.
    def shape(self, bits_per_s, port="to-cloud", burst_bytes=3072, buffer="latency 2s"):
        tbf = f"tbf rate {bits_per_s:.0f} burst {burst_bytes:.0f} {buffer}"
        run(f"tc -n {self.router} qdisc replace dev {port} root {tbf}")

    def drop_everything(self, is_dropping):
        run(f"ip -n {self.router} link set to-cloud {'nomaster' if is_dropping else 'master bridge'}")


@contextlib.contextmanager
def started(command, **options):
    """Gives the process and the line that it prints when it is ready."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            if not (line := process.stdout.readline().strip()):
                raise RuntimeError(f"this ended before it was ready: {' '.join(process.args)}")
            yield process, line
        finally:
            process.terminate()


@contextlib.contextmanager
def serving(bundle, prefix, host, *more_options):
    options = f"--listen {host}:0 --insecure --runtime onnxruntime --threads 1".split()
    command = [*prefix, sys.executable, "-m", "splitwire", "serve", bundle, *options, *more_options]
    with started(command, stderr=subprocess.DEVNULL) as (_, address):
        yield address
