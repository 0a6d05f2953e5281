"""Connects to a coordinator as the `dsv` command does, with the same environment variables."""

import ipaddress
import os
import re
from pathlib import Path

import grpc

PathName = str | os.PathLike[str]

_DEFAULT_ADDRESS = "127.0.0.1:7470"
_ADDRESS = re.compile(r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]+)):\d{1,5}")
_PATIENT = (("grpc.keepalive_time_ms", 10_000),)
# With a standby coordinator, these options detect a frozen leader within seconds.
_IMPATIENT = (
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.min_reconnect_backoff_ms", 1000),  # How long connecting may take.
)
_OPTIONS = (
    # Read each stream on the caller's thread. gRPC's background thread would race with close().
    ("SingleThreadedUnaryStream", 1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", 16 << 20),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


def open_channels(
    addresses: str | None,
    tls_ca: PathName | None,
    tls_cert: PathName | None,
    tls_key: PathName | None,
    insecure: bool | None,
) -> list[grpc.Channel]:
    """Opens a channel to each comma-separated address: a coordinator and any standbys.

    A channel uses TLS if a TLS file is named, or if the host is remote and `insecure` is not set.
    """
    roots = _read(tls_ca, "DSV_TLS_CA")
    certificate, key = _read(tls_cert, "DSV_TLS_CERT"), _read(tls_key, "DSV_TLS_KEY")
    if (certificate is None) != (key is None):
        raise ValueError("give both tls_cert and tls_key, or neither")
    if insecure is None:
        insecure = os.environ.get("DSV_INSECURE", "").lower() in ("1", "true", "yes", "on")

    each = (addresses or os.environ.get("DSV_COORDINATOR") or _DEFAULT_ADDRESS).split(",")
    timing = _IMPATIENT if len(each) > 1 else _PATIENT

    def open_channel(address: str) -> grpc.Channel:
        loopback = _is_loopback(address)
        options = [*_OPTIONS, *timing, ("grpc.enable_http_proxy", int(not loopback))]
        if roots is None and certificate is None and (loopback or insecure):
            return grpc.insecure_channel(address, options)
        credentials = grpc.ssl_channel_credentials(roots, key, certificate)
        return grpc.secure_channel(address, credentials, options)

    return [open_channel(address.strip()) for address in each]


def token_metadata(token: str | None, token_file: PathName | None) -> tuple[tuple[str, str], ...]:
    """Returns the authorization header for every call. Error messages never show the token."""
    if token is None:
        stored = _read(token_file, "DSV_TOKEN_FILE")
        token = os.environ.get("DSV_TOKEN", "") if stored is None else stored.decode("latin-1")
    token = token.strip()
    if not re.fullmatch(r"[!-~]*", token):
        raise ValueError("a token is one word of printable ASCII, without its role")
    return (("authorization", f"Bearer {token}"),) if token else ()


def _read(path: PathName | None, variable: str) -> bytes | None:
    path = path or os.environ.get(variable)
    return Path(path).read_bytes() if path else None


def _is_loopback(address: str) -> bool:
    match = _ADDRESS.fullmatch(address)
    if match is None:
        raise ValueError(f"the address is {address!r}; allowed: HOST:PORT")
    host = match["v6"] or match["host"]
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
