"""From options to a sandbox's network record, and from that to what its guest is told."""

import time

import attrs

from .. import _listening
from .._model.errors import InvalidOption
from .._model.network import Grant, Network, placeholder
from .._model.options import Options
from .._model.records import Defaults
from .._model.rules import parse_rule
from .host_network import HostNetwork
from .policy import Policy

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# For the programs that bring their own list of authorities.
_BUNDLE_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT"),
    *("GIT_SSL_CAINFO", "NODE_EXTRA_CA_CERTS"),
)


def changed(network: Network, options: Options, host_network: HostNetwork) -> Network:
    """Return `network` with each setting that `options` gives replaced, or raise InvalidOption."""
    given = {
        name: value
        for name in attrs.fields_dict(Network)
        if (value := getattr(options, name)) is not None
    }
    if options.secrets:
        given["secrets"] = {
            name: Grant(hosts=secret.hosts, expires_at=secret.ttl and time.time() + secret.ttl)
            for name, secret in options.secrets.items()
        }
    network = attrs.evolve(network, **given)
    if options.bridge is not None:
        host_network.require_permitted(options.bridge.name)
    if network.bridge is not None and (network.allow or network.secrets or network.private_network):
        raise InvalidOption(
            "a sandbox on a bridge cannot have allow, secrets or private_network",
            hint="its traffic does not pass through qsbx, so the host's firewall is its policy",
        )
    # Only new secrets are checked, so that nothing stands in the way of taking a rule away.
    if options.secrets:
        _check_secrets(network, options)
        _ = host_network.authority  # If there can be none, say so before anything has changed.
    if options.ca_certs:
        _listening.client_context(options.ca_certs)  # It refuses a damaged certificate.
    return network


def _check_secrets(network: Network, options: Options) -> None:
    policy = Policy(network, lambda _: False)
    for name, grant in network.secrets.items():
        if name in (options.env or {}):
            raise InvalidOption(f"{name} is in both env and secrets", hint="take it out of env")
        for host in grant.hosts:
            if not policy.covers(parse_rule(host)):
                raise InvalidOption(
                    f"the secret {name} is for {host}, which is not allowed",
                    hint=f"add {host} to allow",
                )


def guest_defaults(network: Network, defaults: Defaults) -> Defaults:
    """Add the variables that hold placeholders and point to the trusted authorities."""
    if not network.secrets and not network.ca_certs:
        return defaults
    placeholders = {name: placeholder(name) for name in network.secrets}
    env = {**dict.fromkeys(_BUNDLE_VARIABLES, _BUNDLE), **defaults.env, **placeholders}
    return attrs.evolve(defaults, env=env)


def guest_authorities(network: Network, host_network: HostNetwork) -> str:
    return network.ca_certs + (host_network.authority_pem() if network.secrets else "")
