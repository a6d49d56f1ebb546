"""TLS keys that are made for one cluster. Whoever holds them can run code on it."""

from dataclasses import dataclass, field

from distributed import Security


@dataclass(frozen=True)
class Keys:
    certificate: str
    """It signs itself, and both ends of every connection must show it."""
    private_key: str = field(repr=False)

    @classmethod
    def make(cls) -> "Keys":
        made = Security.temporary()
        return cls(str(made.tls_client_cert), str(made.tls_client_key))

    def for_client(self) -> Security:
        return Security(
            require_encryption=True,
            tls_ca_file=self.certificate,
            tls_client_cert=self.certificate,
            tls_client_key=self.private_key,
        )
