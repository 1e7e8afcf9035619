"""The image's health check. It uses the standard library alone, so that it starts quickly."""

import http.client
import os
import re
import ssl
import sys

given = os.environ.get("BATCHFEED_PORT", "")
try:
    # Kubernetes and Docker's links set it to the address of a service named batchfeed, which the server ignores too.
    port = 8750 if re.fullmatch(r"|(tcp|udp|sctp)://.+:\d+", given) else int(given)
except ValueError:
    sys.exit(f"BATCHFEED_PORT={given!r} is not a port")
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
if os.environ.get("BATCHFEED_TLS_CERT"):
    # It asks only the server beside it, whose certificate is for another name.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=2, context=context)
try:
    connection.request("GET", "/readyz")
    with connection.getresponse() as answer:
        sys.exit(answer.status != 200)
except OSError as error:
    sys.exit(f"no answer: {error}")
finally:
    connection.close()
