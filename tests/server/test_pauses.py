"""The server's own pause is not a caller's slowness. Here the pause is what is tested."""

import signal
import time

import batchfeed as bf
from tests.support.sockets import answer_on, connect
from tests.support.staging import NUMBER

LIMIT = 1.0
BODY = b'{"records": [[1]]}'
REQUEST = b"POST /v1/queues/q/enqueue HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s" % (len(BODY), BODY)


def test_requests_that_were_half_sent_when_the_server_was_stopped_are_served(own_server):
    server = own_server("--limit", f"header_seconds={LIMIT},silence_seconds={LIMIT}")
    with bf.Client(server.url) as client:
        queue = client.create_queue("q", components=NUMBER)
        with connect(server, REQUEST[:20]) as in_head, connect(server, REQUEST[:-5]) as in_body:
            assert [queue.size(), queue.size()] == [0, 0]  # By now the server has read both halves.
            server.process.send_signal(signal.SIGSTOP)
            time.sleep(1.5 * LIMIT)
            server.process.send_signal(signal.SIGCONT)
            assert queue.size() == 0  # By now its overdue timers have run.
            in_head.sendall(REQUEST[20:])
            in_body.sendall(REQUEST[-5:])
            assert [answer_on(each).status for each in (in_head, in_body)] == [200, 200]
