"""The options of a `nats://` address. Those of a stream are `StreamOptions`, beside `Stream`."""

from collector.transport.options import Options


class BrokerOptions(Options):
    """What every `nats://` address takes. All but `tls` are paths of files."""

    creds: str | None = None
    tls: bool = False
    tls_ca: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None


class IngestOptions(BrokerOptions):
    """For the address at which actors reach a collector."""

    name: str | None = None  # the collector's
