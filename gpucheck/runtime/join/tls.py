"""Mutual TLS from a shared secret.

Each node derives the same key and certificate from the token, and trusts no other. A handshake
therefore succeeds only between two nodes that know the token, and the token itself is never sent.
"""

import datetime
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from gpucheck.model.join import TOKEN_VARIABLE


def tls_context(*, is_server: bool) -> ssl.SSLContext:
    token = os.fsencode(os.environ[TOKEN_VARIABLE].strip())
    # Slow on purpose: anyone who connects sees the public key, and could test guesses against it.
    seed = Scrypt(salt=b"gpucheck join", length=32, n=2**15, r=8, p=1).derive(token)
    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gpucheck")])
    # Valid at any time, since a node's clock may be wrong.
    start, end = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, start, end)
    certificate = builder.sign(key, None).public_bytes(serialization.Encoding.PEM)
    private = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=certificate.decode())
    with os.fdopen(os.memfd_create("key"), "wb", buffering=0) as file:  # ssl reads only files
        file.write(private + certificate)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
