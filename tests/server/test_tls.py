import pickle
import signal

import numpy as np
import pytest
import trustme

import batchfeed as bf
from batchfeed.errors import InvalidArgument, Unauthenticated, Unavailable
from batchfeed.server.run import Server, Settings
from tests.support.staging import until

BLOB = [bf.Component("x", "uint8", [-1])]


def issue(folder, name):
    """Writes the server's certificate and key, and gives the file of a new authority that signed them."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / name)
    signed = authority.issue_cert("127.0.0.1")
    signed.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    signed.private_key_pem.write_to_path(folder / "key.pem")
    return folder / name


async def test_both_clients_speak_tls_and_a_hangup_renews_the_certificate(own_server, tmp_path, monkeypatch):
    first = issue(tmp_path, "first.pem")
    server = own_server("--tls-cert", tmp_path / "cert.pem", "--tls-key", tmp_path / "key.pem")
    data = np.random.default_rng(0).integers(0, 256, 2**22, np.uint8)
    with bf.Client(server.url, ca_file=first) as client:
        queue = client.create_queue("q", components=BLOB)
        pickle.loads(pickle.dumps(queue)).enqueue_many({"x": [data, data]})
        with queue.batches(1) as stream:  # Leaving it interrupts a parked fetch.
            assert (next(stream)["x"][0] == data).all()
            next(stream)
            stream.commit()
            until(lambda: queue.info().waiters)
        queue.enqueue([data])
    monkeypatch.setenv("BATCHFEED_CA_FILE", str(issue(tmp_path, "second.pem")))
    with bf.Client(server.url) as client, pytest.raises(Unauthenticated, match="not trusted.*--ca-file"):
        client.list_queues()
    async with bf.AsyncClient(server.url) as client:
        with pytest.raises(Unauthenticated, match="not trusted"):
            await client.list_queues()
        server.process.send_signal(signal.SIGHUP)
        until(lambda: "read the certificate again" in "".join(server.log))
        assert ((await (await client.queue("q")).dequeue())["x"] == data).all()
    with bf.Client(server.url.replace("127.0.0.1", "localhost")) as client, pytest.raises(Unauthenticated):
        client.list_queues()
    with (
        bf.Client(server.url.replace("https", "http"), retry_for=0) as client,
        pytest.raises(Unavailable, match="https"),
    ):
        client.list_queues()


def test_mistakes_with_certificates_are_named(server, tmp_path):
    (tmp_path / "other").mkdir()
    issue(tmp_path, "ca.pem"), issue(tmp_path / "other", "ca.pem")
    for cert, key, cause in [
        (None, "key.pem", "needs --tls-cert"),
        ("cert.pem", None, "its PEM key"),
        ("cert.pem", "absent.pem", "--tls-key .* cannot be read"),
        ("cert.pem", "other/key.pem", "not that of the certificate"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            Server(Settings("127.0.0.1", 0, tls_cert=cert and tmp_path / cert, tls_key=key and tmp_path / key))
    url = server.url.replace("http", "https")
    for ca_file, error, cause in [
        ("absent.pem", InvalidArgument, "No such file"),
        ("key.pem", InvalidArgument, "no PEM certificate"),
        ("ca.pem", Unavailable, "use http://"),
    ]:
        with bf.Client(url, ca_file=tmp_path / ca_file, retry_for=0) as client, pytest.raises(error, match=cause):
            client.list_queues()
