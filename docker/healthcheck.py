"""The image's health check. It uses the standard library alone, so that it starts quickly."""

import http.client
import os
import ssl
import sys

port = int(os.environ.get("BATCHFEED_PORT", "8750"))
connection = http.client.HTTPConnection("127.0.0.1", port, timeout=2)
if os.environ.get("BATCHFEED_TLS_CERT"):
    # It asks only the server beside it, whose certificate is for another name.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection("127.0.0.1", port, timeout=2, context=context)
try:
    connection.request("GET", "/readyz")
    sys.exit(connection.getresponse().status != 200)
except OSError as error:
    sys.exit(f"no answer: {error}")
