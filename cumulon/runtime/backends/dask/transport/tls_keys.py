"""TLS keys that are made for one cluster. Whoever holds them can run code on it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from distributed import Security


@dataclass(frozen=True)
class TlsKeys:
    certificate: str
    """It signs itself, and both ends of every connection must show it."""
    private_key: str = field(repr=False)

    @classmethod
    def make(cls) -> "TlsKeys":
        """Dask's own would be valid only from this computer's now, which may be ahead."""
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec

        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
        name, pem = x509.Name.from_rfc4514_string("CN=cumulon"), serialization.Encoding.PEM
        lasting = now - timedelta(days=1), now + timedelta(days=400)
        certificate = x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), *lasting
        ).sign(key, hashes.SHA256())
        secret = key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        return cls(certificate.public_bytes(pem).decode(), secret.decode())

    def for_client(self) -> Security:
        return Security(
            require_encryption=True,
            tls_ca_file=self.certificate,
            tls_client_cert=self.certificate,
            tls_client_key=self.private_key,
        )
