"""Letting `jax.device_put` cross processes, as a pipeline's stages need.

JAX uses the backend's own transfers where it has them, as a GPU's has. Otherwise it needs sockets,
which it opens at the first transfer. It reads these settings as its backend starts.
"""

import os
import socket

import jax

from meshwright.sharding.topology import TRANSFER_ADDRESS

# JAX's minute is over while the other stage still compiles. A job that is stuck has the watchdog.
_WAIT_SECONDS = 6 * 3600
# As many as JAX would open, but those would listen on every interface.
_ACCELERATOR_SOCKETS = 4


def accept(host: str, on_cpu: bool) -> None:
    """Give JAX an address on `host`, and keep whatever the user has set."""
    with socket.socket() as probe:  # JAX publishes the address as given, so it needs a real port.
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    sockets = 1 if on_cpu else _ACCELERATOR_SOCKETS
    slices = os.environ.get("MEGASCALE_NUM_SLICES", "1")
    settings = {
        TRANSFER_ADDRESS: f"{host}:{port}",
        "jax_cross_host_transport_addresses": ",".join([f"{host}:0"] * sockets),
        "jax_cross_host_transfer_timeout_seconds": _WAIT_SECONDS,
        # A TPU's own links end with its slice, and sockets work between any two hosts.
        "jax_force_dcn_cross_host_transfers": slices.isdecimal() and int(slices) > 1,
    }
    for name, value in settings.items():
        if not jax.config.values[name]:
            jax.config.update(name, value)
