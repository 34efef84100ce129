"""Tries the TLS files at the start. gRPC would report a bad one only as a handshake that fails."""

import ssl
from collections.abc import Iterator
from pathlib import Path


class _EncryptedKeyError(Exception):
    pass


def tls_problems(ca: Path | None, certificate: Path | None, key: Path | None) -> Iterator[tuple[str, str]]:
    """Each is a key of the table, and what is wrong with its file."""
    files = {"ca": ca, "certificate": certificate, "key": key}
    problems = {name: _file_problem(path, name == "key") for name, path in files.items() if path}
    if certificate and key and not problems["certificate"] and not problems["key"]:
        problems["key"] = _pair_problem(certificate, key)
    return ((name, problem) for name, problem in problems.items() if problem)


def _file_problem(path: Path, is_key: bool) -> str:
    try:
        content = path.read_bytes()
        if is_key and b"PRIVATE KEY-----" not in content:
            return f"{path} holds no private key in PEM form; `openssl pkey` converts other forms"
        if not is_key:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        return f"{path} holds no whole certificate in PEM form; `openssl x509` converts other forms"
    except OSError as error:
        return f"cannot read {path}: {error.strerror}; name a PEM file that this user may read"
    return ""


def _pair_problem(certificate: Path, key: Path) -> str:
    def refuse_passphrase() -> str:
        # Without a callback, OpenSSL would ask at the terminal.
        raise _EncryptedKeyError

    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(certificate, key, refuse_passphrase)
    except _EncryptedKeyError:
        return f"{key} has a passphrase; write a copy without one with `openssl pkey -in KEY -out COPY`"
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            return f"{key} does not belong to {certificate}; name the key that the certificate was made for"
        return (
            f"{key} is damaged or too weak ({error.reason or 'not PEM'}); copy it again, or make a new pair"
        )
    return ""
