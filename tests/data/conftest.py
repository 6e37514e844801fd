import shutil
import ssl
import subprocess

import pytest


def create_tls_context(path):
    """Write a self-signed certificate for 127.0.0.1 and its key to `path`, and return a server context for it."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key_flags = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    flags = f"req -x509 {key_flags} -nodes -subj /CN={path.stem} -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *flags.split(), "-keyout", path, "-out", path], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    return context


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """Return a server context whose certificate Python trusts."""
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "trusted.pem"))
    return create_tls_context(tmp_path / "trusted.pem")


@pytest.fixture
def untrusted_tls(tmp_path):
    return create_tls_context(tmp_path / "untrusted.pem")
