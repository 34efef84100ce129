"""TLS, client certificates and device tokens. docs/security.md is the operator's page."""

from splitwire_cloud.security.access import Security

__all__ = ["Security"]
