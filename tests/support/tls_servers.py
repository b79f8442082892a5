"""Redis and RabbitMQ servers that accept only TLS connections, from one user.

Each `.url` carries the credentials and names the certificate to trust, as its client library
expects. `.certificate` is that file.
"""

import datetime
import ipaddress
from pathlib import Path
from urllib.parse import quote

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.support.managed_process import LOOPBACK
from tests.support.servers import RabbitServer, RedisServer

USER = "perdure"
PASSWORD = "s3cret/p@ss:word"  # It needs escaping in a URL, as generated passwords often do.
_CREDENTIALS = f"{USER}:{quote(PASSWORD, safe='')}"


def write_certificate(directory: Path) -> tuple[Path, Path]:
    """Writes a self-signed certificate for loopback and its key, and returns their paths."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=localhost")
    hosts = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address(LOOPBACK))]
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - day)
        .not_valid_after(now + day)
        .add_extension(x509.SubjectAlternativeName(hosts), critical=False)
        .sign(key, hashes.SHA256())
    )
    certificate_path, key_path = directory / "certificate.pem", directory / "key.pem"
    pem = serialization.Encoding.PEM
    certificate_path.write_bytes(certificate.public_bytes(pem))
    key_path.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return certificate_path, key_path


class SecureRedisServer(RedisServer):
    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        self.certificate, key = write_certificate(self.directory)
        self.options |= {
            "port": 0,
            "tls-port": self.port,
            "tls-cert-file": self.certificate,
            "tls-key-file": key,
            "tls-auth-clients": "no",
            "user default": "off ~* +@all",
            f"user {USER}": f"on >{PASSWORD} ~* &* +@all",
        }

    @property
    def url(self) -> str:
        query = f"ssl_ca_certs={quote(str(self.certificate))}"
        return f"rediss://{_CREDENTIALS}@{LOOPBACK}:{self.port}/0?{query}"


class SecureRabbitServer(RabbitServer):
    def __init__(self, config: dict[str, object] | None = None) -> None:
        super().__init__(config)
        self.certificate, key = write_certificate(self.directory)
        self.config |= {
            "listeners.ssl.default": self.config.pop("listeners.tcp.default"),
            "listeners.tcp": "none",
            "ssl_options.certfile": self.certificate,
            "ssl_options.keyfile": key,
            "ssl_options.verify": "verify_none",
            "ssl_options.fail_if_no_peer_cert": "false",
            "default_user": USER,
            "default_pass": PASSWORD,
        }

    @property
    def url(self) -> str:
        query = f"cafile={quote(str(self.certificate))}"
        return f"amqps://{_CREDENTIALS}@{LOOPBACK}:{self.port}/?{query}"
