import shutil
import ssl
import subprocess

import pytest

import batchfeed as bf
from batchfeed.errors import Unauthenticated


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_a_certificate_that_fails_for_another_cause_is_not_blamed_on_the_ca_file(own_server, tmp_path, monkeypatch):
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for command in (
        f"req -x509 {key} -keyout ca.key -out ca.pem -subj /CN=authority",
        f"req -x509 {key} -keyout key.pem -out cert.pem -subj /CN=feed -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    server = own_server("--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem")

    def refusal(url, strict):
        def create_context(**options):
            context = default_context(**options)
            context.verify_flags = ssl.VERIFY_X509_STRICT if strict else ssl.VERIFY_DEFAULT  # Strict since Python 3.13.
            return context

        monkeypatch.setattr(ssl, "create_default_context", create_context)
        with pytest.raises(Unauthenticated) as refused:
            bf.Client(url, ca_file=tmp_path / "ca.pem").list_queues()
        assert "ca_file" not in str(refused.value)
        return str(refused.value)

    default_context = ssl.create_default_context
    assert "keyUsage=keyCertSign" in refusal(server.url, strict=True)
    assert "subjectAltName" in refusal(server.url.replace("127.0.0.1", "localhost"), strict=False)
