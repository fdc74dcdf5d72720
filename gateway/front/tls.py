"""TLS for the listeners."""

import ssl
from collections.abc import Callable

from gateway.settings.models import CannotRun, Http


def tls_context(http: Http) -> ssl.SSLContext | None:
    """The listeners' certificate and key, loaded. None if the settings ask for plain HTTP."""
    if http.tls_cert_file is None:
        if http.tls_key_file is not None:
            raise CannotRun("http.tls_key_file needs http.tls_cert_file")
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.set_alpn_protocols(["http/1.1"])
    try:
        # Without a password, OpenSSL would wait on the terminal for that of an encrypted key.
        context.load_cert_chain(http.tls_cert_file, http.tls_key_file, password="")
    except OSError as problem:
        raise CannotRun(
            f"Cannot use http.tls_cert_file ({http.tls_cert_file}) with http.tls_key_file "
            f"({http.tls_key_file or 'not set'}): {problem}. "
            "They must be a PEM certificate chain and its unencrypted key."
        ) from None
    return context


def renewing(current: Callable[[], ssl.SSLContext | None]) -> ssl.SSLContext | None:
    """A context for a listener, whose new connections get the certificate of `current()`."""

    def switch(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        if newest := current():
            connection.context = newest

    if first := current():
        first.sni_callback = switch
    return first
