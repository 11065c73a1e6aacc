"""Starts the Ray processes of one node.

They are private to the job, are sized to the job's allocation, and make no outside connections.
"""

import importlib.metadata
import ipaddress
import os
import secrets
import site
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from hardware import Platform
from hardware.platform import EnvChanges
from trainer.errors import BadInput, RunError, suggest
from trainer.system.files import write_file
from trainer.system.processes import die_with_parent

FIRST_RAY_WITH_TOKENS = (2, 52)
MIN_OBJECT_STORE_BYTES, MAX_OBJECT_STORE_BYTES = 2**29, 2**33
RAY_COMMAND = "import sys; sys.modules['grpc'] = None; from ray.scripts.scripts import main; main()"
"""Runs Ray's CLI with gRPC hidden. With gRPC, the head starts a Ray Client server that no flag turns off."""
PACKAGE_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Address:
    interface: str
    ip: str


LOOPBACK = Address("lo", "127.0.0.1")


def find_address(interface: str | None, node_name: str) -> Address:
    """Returns the address at which other nodes reach this one.

    If `interface` is given, its address is used. Otherwise the address to which `node_name` resolves is used. If the
    name resolves to none of the node's external addresses, the node must have exactly one address apart from loopback.
    """
    addresses = [
        Address(name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    ]
    names = [address.interface for address in addresses]
    if interface is not None:
        if interface not in names:
            raise BadInput(
                f"network.interface: {node_name} has no {interface} with an address; {suggest(interface, names)}"
            )
        return addresses[names.index(interface)]
    external = [address for address in addresses if not ipaddress.ip_address(address.ip).is_loopback]
    try:
        resolved = socket.gethostbyname_ex(node_name)[2]
    except OSError:
        resolved = []
    named = [address for address in external if address.ip in resolved]
    if not named and len(external) != 1:
        raise BadInput(
            f"network.interface: can't tell which interface {node_name} should use; choose from {', '.join(names)}"
        )
    return (named or external)[0]


def require_tokens(version: str | None = None) -> None:
    """Raises BadInput unless Ray supports token authentication. `version` defaults to the installed version.

    An older Ray silently ignores the token, and lets anyone on the cluster run code as the user.
    """
    try:
        version = version or importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        raise BadInput(f"this run needs Ray, which {sys.executable} lacks") from None
    if tuple(map(int, version.split(".")[:2])) < FIRST_RAY_WITH_TOKENS:
        raise BadInput(
            f"Ray {version} has no token authentication, so anyone who reaches its ports could run code as you; "
            f"install Ray {'.'.join(map(str, FIRST_RAY_WITH_TOKENS))} or later, "
            "or set network.ray_token: false in the site file"
        )


def write_token(file: Path) -> None:
    write_file(file, secrets.token_hex(32), mode=0o600)


def ray_variables(platform: Platform, address: Address, token_file: Path | None) -> EnvChanges:
    """Returns the environment variables for Ray's processes and its drivers.

    Collectives use the same network interface as Ray, unless the user's environment names another.
    """
    interfaces = {"GLOO_SOCKET_IFNAME": address.interface, **platform.interface_env(address.interface)}
    return {
        "RAY_ADDRESS": None,
        "RAY_AUTH_TOKEN": None,
        "RAY_AUTH_MODE": "token" if token_file else "disabled",
        "RAY_AUTH_TOKEN_PATH": str(token_file) if token_file else None,
        "RAY_USAGE_STATS_ENABLED": "0",
        # The head posts one report even when usage stats are off. A URL with no host prevents that.
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",
        # Ray's memory monitor watches the whole node, and would kill our workers when another job fills the memory.
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_automatic_object_spilling_enabled": "false",
        # By default, Ray's workers, which drive the devices, would get a lower CPU priority than the graders.
        "RAY_worker_niceness": "0",
        "RAY_DEDUP_LOGS": "0",
        "RAY_COLOR_PREFIX": "0",
        # Despite its name, this variable also works on Linux. Unless it is 0, Ray replaces 127.0.0.1 with the address
        # of the interface that routes to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if address == LOOPBACK else "1",
        "VLLM_HOST_IP": address.ip,
        **{name: os.environ.get(name, value) for name, value in interfaces.items()},
    }


@dataclass(frozen=True)
class RayNode:
    """One node of the job's Ray cluster, with the resources that Ray may use on it."""

    platform: Platform
    address: Address
    devices: int
    cpus: int
    memory_bytes: int
    scratch: Path
    """A node-local folder. Its path must be short, because Ray creates Unix sockets in it."""

    def command(self, head_address: str | None) -> list[str]:
        """Returns the `ray start` command that joins the head at `head_address`, or starts the head if that is None."""
        store = min(max(self.memory_bytes // 10, MIN_OBJECT_STORE_BYTES), MAX_OBJECT_STORE_BYTES)
        head = ["--head", "--port=0", "--include-dashboard=false", "--no-monitor"]
        return [
            *(sys.executable, "-c", RAY_COMMAND, "start", "--block"),
            *([f"--address={head_address}"] if head_address else head),
            f"--node-ip-address={self.address.ip}",
            f"--temp-dir={self.scratch / 'ray'}",
            f"--num-cpus={self.cpus}",
            f"--memory={self.memory_bytes}",
            f"--object-store-memory={store}",
            *self.platform.ray_start_flags(self.devices),
            *("--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"),
        ]

    def start(self, head_address: str | None, keep_waiting: Callable[[], None]) -> "subprocess.Popen[bytes]":
        """Starts Ray on this node, and returns its process once it is up. With no `head_address`, it starts the head.

        `keep_waiting` is called repeatedly during the wait, and may raise to abort it.
        """
        # Ray gets a temporary home folder with an empty bootstrap config. Without that file, the head tries to reach
        # the metadata servers of three cloud providers.
        home = Path(tempfile.mkdtemp(prefix="home-", dir=self.scratch))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": str(home),
            "PYTHONUSERBASE": site.getuserbase(),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(PACKAGE_ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            # Baton starts few workers, and Ray would start an idle one for every core.
            "RAY_enable_worker_prestart": "false",
        }
        with self.log_file.open("wb") as log:
            process = subprocess.Popen(
                self.command(head_address),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                preexec_fn=die_with_parent,
            )
        while b"Ray runtime started" not in self.log_file.read_bytes() or not (head_address or self.head_address()):
            self.require_alive(process)
            keep_waiting()
            time.sleep(0.05)
        return process

    def require_alive(self, process: "subprocess.Popen[bytes]") -> None:
        """Raises RunError with the end of Ray's log if the process has exited."""
        if process.poll() is not None:
            tail = "\n".join(self.log_file.read_text(errors="replace").splitlines()[-20:])
            raise RunError(f"Ray ended on {socket.gethostname()} with exit code {process.returncode}\n{tail}")

    def head_address(self) -> str:
        """Returns the address of the head on this node, or an empty string until the head has written it."""
        file = self.scratch / "ray" / "ray_current_cluster"
        return file.read_text().strip() if file.exists() else ""

    @property
    def log_file(self) -> Path:
        return self.scratch / "ray-start.log"
