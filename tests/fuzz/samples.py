"""A valid value, as plain data, of every type that the codec reads."""

import enum
import json
import types
import typing
from pathlib import Path

import attrs

from qsbx._model import codec, guest, traffic, watching
from qsbx._model.events import EVENTS
from qsbx._model.network import Bridge, Network, Secret
from qsbx._model.options import ForkOptions, Mount, Options, PoolOptions, UpdateOptions
from qsbx._model.records import Departure, Image, Manifest, Snapshot, Volume
from qsbx._model.tokens import Token
from qsbx._model.transport import REQUESTS

KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f me"
_FOLDER = Path(__file__).parents[1] / "store" / "format-1"
RECORDS = {
    kind: json.loads((_FOLDER / f"{name}.json").read_text())
    for name, kind in {
        "sandbox-moving": Manifest,
        "checkpoint": Snapshot,
        "volume": Volume,
        "layered-image": Image,
        "token": Token,
        "departure": Departure,
    }.items()
}
RECORDS[Manifest]["network"] |= {
    "allow": ["a.test:443"],
    "extra_hosts": {"a.test": "192.0.2.1"},
    "secrets": {"KEY": {"hosts": ["a.test"], "expires_at": 1.0}},
}

OPTIONS = codec.dump(
    Options(
        name="a",
        cpus=1,
        memory=1 << 30,
        disk=1 << 30,
        ttl=1.0,
        idle=1.0,
        env={"A": "b"},
        labels={"a": "b"},
        volumes={"/v": Mount("v")},
        allow=("a.test",),
        extra_hosts={"a.test": "192.0.2.1"},
        ssh_keys=(KEY,),
        secrets={"KEY": Secret("value", hosts=["a.test"])},
        bridge=Bridge("br0", address="10.0.0.5/24", gateway="10.0.0.1", nameservers=["10.0.0.1"]),
        user_data="#!/bin/sh",
    )
)

_BY_TYPE = {str: "a", bytes: b"a", int: 1, float: 1.0, bool: True, Options: OPTIONS}
_BY_TYPE |= {Network: RECORDS[Manifest]["network"], Bridge: OPTIONS["bridge"]}
_BY_TYPE |= {kind: codec.dump(codec.load(kind, data)) for kind, data in RECORDS.items()}
_BY_NAME = {
    "embed": ["https://app.example.com"],
    "status": "healthy",
    "diff_ids": ["sha256:" + "0" * 64],
    "workdir": "/",
    "chunks": [None, None],
}


def _only(options):
    return {key: value for key, value in OPTIONS.items() if key in options.__annotations__}


_BY_OPERATION = {
    "update": {"options": _only(UpdateOptions)},
    "fork": {"options": _only(ForkOptions)},
    "keep_pool": {"options": _only(PoolOptions)},
    "assemble_image": {"id": None, "digests": []},
    "create_token": {"within": None},
}


def sample(kind):
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (types.UnionType, typing.Union):
        return sample(args[0])
    if origin is tuple:
        return [sample(args[0])]
    if origin is dict:
        return {sample(args[0]): sample(args[1])}
    if kind in _BY_TYPE:
        return _BY_TYPE[kind]
    if issubclass(kind, enum.Enum):
        return next(iter(kind)).value
    hints = typing.get_type_hints(kind)
    fields = {n: _BY_NAME.get(n) or sample(hints[n]) for n in attrs.fields_dict(kind)}
    return fields | _BY_OPERATION.get(getattr(kind, "op", None), {})


_FROM_AGENT = [guest.Greeting, guest.Status, guest.Configured, guest.Unpacked, guest.Failure]
_FROM_AGENT += [traffic.OutboundRequests, watching.Peek]
REPLIES = list(
    dict.fromkeys([*(kind.reply for kind in REQUESTS.values()), *_FROM_AGENT, *EVENTS.values()])
)
