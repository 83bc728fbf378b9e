"""Two machines on a cable of their own. Each has its own network, name, processes and scratch disk, and no way out."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

from openrlhf_purm.ppo.cpu import private_copy

ADDRESSES = {"node1": "10.77.0.1", "node2": "10.77.0.2"}


def wait_for(condition, seconds, explain=lambda: ""):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.5)
    return result


class Machine:
    def __init__(self, name, folder, environment):
        self.name, self.folder, self.address = name, folder, ADDRESSES[name]
        self.environment = environment
        setup = (
            f"hostname {name} && ip link set lo up && mount --bind {folder}/hosts /etc/hosts && "
            "mount -t tmpfs none /var/tmp && mount -t tmpfs none /dev/shm && echo && while :; do sleep 1; done"
        )
        spaces = "--net --uts --mount --pid --fork --mount-proc --kill-child"
        self.holder = subprocess.Popen(["unshare", *spaces.split(), "bash", "-c", setup], stdout=subprocess.PIPE)
        assert self.holder.stdout.readline(), "these tests need root"
        (self.init,) = psutil.Process(self.holder.pid).children()

    def _command(self, line):
        line = f"cd {shlex.quote(str(self.folder))} && {line}"
        return ["nsenter", "--target", str(self.init.pid), "--net", "--uts", "--mount", "--pid", "bash", "-c", line]

    def run(self, line, check=True, **variables):
        done = subprocess.run(
            self._command(line), env=self.environment | variables, capture_output=True, text=True, timeout=1200
        )
        assert not (check and done.returncode), (done.stdout + done.stderr)[-6000:]
        return done

    def start(self, line, log, **variables):
        with (self.folder / log).open("w") as file:
            return subprocess.Popen(self._command(line), env=self.environment | variables, stdout=file, stderr=file)

    def processes(self, title):
        """Those of this machine whose command line holds `title`."""
        namespace = Path(f"/proc/{self.init.pid}/ns/pid").readlink()
        found = [p for p in psutil.process_iter(["cmdline"]) if title in " ".join(p.info["cmdline"] or ())]
        return [p for p in found if os.path.realpath(f"/proc/{p.pid}/ns/pid").endswith(str(namespace))]

    def power_off(self):
        """It falls silent, with no connection closed. Its network stays, or the cable's other end would go too."""
        if self.holder.poll() is None:
            self.network = Path(f"/proc/{self.init.pid}/ns/net").open()  # noqa: SIM115
            self.run("ip addr flush dev eth0", check=False)
        self.holder.kill()
        self.holder.wait()


def two_machines(folder):
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {n}\n" for n, ip in ADDRESSES.items()))
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # With it, Ray does not ask which cloud it is in.
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()} | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin",
        "HOME": str(folder),
        "TMPDIR": "/var/tmp",
        "HF_HOME": HF_HOME,
        "HF_HUB_OFFLINE": "1",
        "PURM_CACHE": str(private_copy.prepare().parent),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES": str(2**29),
        "GLOO_SOCKET_IFNAME": "eth0",
        "DS_ACCELERATOR": "cpu",
        "OMP_NUM_THREADS": "1",
    }
    first, second = (Machine(name, folder, environment) for name in ADDRESSES)
    cable = f"ip link add eth0 netns {first.init.pid} type veth peer name eth0 netns {second.init.pid}"
    subprocess.run(cable.split(), check=True)
    for machine, other in ((first, second), (second, first)):
        # Ray finds its own address from the route to the internet. This one ends at the other machine.
        machine.run(f"ip addr add {machine.address}/24 dev eth0 && ip link set eth0 up")
        machine.run(f"ip route add default via {other.address} && echo 0 > /proc/sys/net/ipv4/ip_forward")
    return first, second
