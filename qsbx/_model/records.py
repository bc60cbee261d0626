"""What is stored in a home. docs/storage.md describes the format.

A record may come from an imported archive, so each field that becomes a file name or a QEMU
option is matched against a pattern here.
"""

import hashlib
import json
import re
import time
from collections.abc import Callable
from typing import Any, Self

import attrs

from . import codec, references
from .image_config import Entrypoint, ImageConfig
from .names import check_name, is_name, new_id
from .network import Network
from .options import MAX_CPUS, MAX_DISK, MAX_MEMORY, MAX_VOLUMES, NEVER, KeptOptions, Options, kept
from .states import State

FORMAT = 2
EMULATED_CPU = "emulated-2"
UNNAMED_CPUS = ("host", "emulated", EMULATED_CPU)
MAX_EXPOSURES = 64
MAX_LAYERS = 64  # Chains are merged long before this.


def _matching(pattern: str) -> Callable[[Any, Any, Any], None]:
    compiled = re.compile(pattern)

    def check(_: object, field: Any, value: str | tuple[str, ...] | None) -> None:
        for item in (value,) if isinstance(value, str) else value or ():
            if not compiled.fullmatch(item):
                raise ValueError(f"{field.name} cannot be {item!r:.200}")

    return check


def _between(low: int, high: int) -> list[Any]:
    return [attrs.validators.ge(low), attrs.validators.le(high)]


def _name(_: object, field: Any, value: Any) -> None:
    if value is not None:
        check_name(value, field.name)


_FILE = _matching(r"(kernel|initrd|raw|state|layer)-[0-9a-f]{64}|layer-[0-9a-f]{16}")
_BASE = _matching(r"memory-([0-9a-f]{64}|[0-9a-f]{16})")
_PAGES = _matching(r"pages-([0-9a-f]{64}|[0-9a-f]{16})")
_DIGEST = _matching(r"sha256:[0-9a-f]{64}")
_WORD = _matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


@attrs.frozen(kw_only=True)
class Defaults:
    """What a command gets unless it asks for something else, and what a boot runs."""

    user: str = "root"
    workdir: str = "/"
    env: dict[str, str] = attrs.Factory(dict)
    config: ImageConfig | None = None
    entrypoint: Entrypoint | None = None


@attrs.frozen(kw_only=True)
class Runtime:
    """The kernel, and the read-only system that the agent runs from."""

    key: str = attrs.field(validator=_WORD)
    kernel: str = attrs.field(validator=_FILE)
    initrd: str = attrs.field(validator=_FILE)
    disk: str = attrs.field(validator=_FILE)

    def files(self) -> list[str]:
        return [self.kernel, self.initrd, self.disk]


@attrs.frozen(kw_only=True)
class ImageLayer:
    """A qcow2 layer of an image.

    With a `chain_id`, the filesystem up to here is that stack of OCI layers, and has `size`.
    """

    file: str = attrs.field(validator=_matching("layer-[0-9a-f]{64}"))
    chain_id: str | None = None
    size: int = 0


@attrs.frozen(kw_only=True)
class Image:
    """A root filesystem: `layers` on `disk`. `size` is the smallest disk that a sandbox can have.

    It keeps the runtime of its time, so an export needs no builder.

    Attributes:
        id: Docker's id for it, which is the digest of its OCI configuration.
        digests: Those of the OCI manifests and indexes that have led to it.
    """

    name: str = attrs.field(converter=references.parse_image_name)
    arch: str = attrs.field(validator=_WORD)
    disk: str = attrs.field(validator=_FILE)
    size: int
    recipe: str | None
    created_at: float
    defaults: Defaults
    runtime: Runtime
    layers: tuple[ImageLayer, ...] = ()
    tenant: str | None = attrs.field(default=None, validator=_name)
    id: str | None = attrs.field(default=None, validator=_DIGEST)
    digests: tuple[str, ...] = attrs.field(default=(), validator=_DIGEST)

    @property
    def digest(self) -> str:
        digests = [name.partition("-")[2] for name in self.chain()]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest() if self.layers else digests[0]

    @property
    def filesystem_size(self) -> int:
        return (self.layers and self.layers[-1].size) or self.size

    def all_digests(self) -> tuple[str, ...]:
        return (f"sha256:{self.digest}", *filter(None, [self.id]), *self.digests)

    def chain(self) -> tuple[str, ...]:
        return (self.disk, *(layer.file for layer in self.layers))

    def files(self) -> list[str]:
        return [*self.chain(), *self.runtime.files()]


@attrs.frozen(kw_only=True)
class Hardware:
    """All that decides QEMU's virtual hardware. A guest is always resumed on what it recorded."""

    arch: str = attrs.field(validator=_WORD)
    machine_type: str = attrs.field(validator=_WORD)
    accel: str = attrs.field(validator=_matching("kvm|tcg"))
    cpu_model: str = attrs.field(validator=_WORD)
    host_cpu: str | None
    nested: bool = False
    cpus: int = attrs.field(validator=_between(1, MAX_CPUS))
    memory: int = attrs.field(validator=_between(1, MAX_MEMORY))
    devices: tuple[str, ...] = attrs.field(validator=_WORD)
    cmdline: str = attrs.field(validator=_matching(r"[ -~]{0,2000}"))
    kernel: str = attrs.field(validator=_FILE)
    initrd: str = attrs.field(validator=_FILE)
    runtime: str = attrs.field(validator=_FILE)

    @property
    def named_cpu(self) -> str | None:
        return None if self.cpu_model in UNNAMED_CPUS else self.cpu_model

    def files(self) -> list[str]:
        return [self.kernel, self.initrd, self.runtime]


@attrs.frozen(kw_only=True)
class Disk:
    """A chain of layers, oldest first. Slot 0 is the root disk; the others hold volumes."""

    slot: int = attrs.field(validator=_between(0, MAX_VOLUMES))
    size: int = attrs.field(validator=_between(1, MAX_DISK))
    layers: tuple[str, ...] = attrs.field(
        validator=[_FILE, attrs.validators.min_len(1), attrs.validators.max_len(MAX_LAYERS)]
    )
    path: str = "/"
    read_only: bool = False
    volume: str | None = attrs.field(default=None, validator=_name)
    keep: bool = True

    @property
    def leased(self) -> bool:
        """Whether this is the one writable copy of a named volume."""
        return self.volume is not None and not self.read_only


def _check_slots(disks: tuple[Disk, ...]) -> None:
    slots = [disk.slot for disk in disks]
    if slots[:1] != [0] or len(set(slots)) < len(slots):
        raise ValueError("the disks must start with slot 0 and each have their own slot")


def _layers(disks: tuple[Disk, ...]) -> list[str]:
    return [layer for disk in disks for layer in disk.layers]


@attrs.frozen(kw_only=True)
class Snapshot:
    """A VM at one instant, immutable. Templates and checkpoints are both snapshots.

    Its RAM is the base `memory`, with the pages in `changes` over it. `saved` has its devices.
    """

    id: str = attrs.field(validator=_name)
    name: str | None = attrs.field(validator=_name)
    sandbox: str | None
    created_at: float
    image: str
    defaults: Defaults
    hardware: Hardware
    disks: tuple[Disk, ...]
    memory: str = attrs.field(validator=_BASE)
    changes: str | None = attrs.field(default=None, validator=_PAGES)
    saved: str = attrs.field(validator=_FILE)
    tenant: str | None = attrs.field(default=None, validator=_name)

    def __attrs_post_init__(self) -> None:
        _check_slots(self.disks)

    def files(self) -> list[str]:
        saved = filter(None, (self.saved, self.memory, self.changes))
        return [*self.hardware.files(), *_layers(self.disks), *saved]


@attrs.frozen(kw_only=True)
class Exposure:
    """A guest's `port`, served at `origin`: its URL without the credential.

    `embed` has the origins that may show it in a frame.
    """

    id: str
    port: int
    origin: str
    created_at: float
    expires_at: float | None
    embed: tuple[str, ...] = attrs.field(default=(), validator=_matching(r"https?://[\w.:%\[\]-]+"))


@attrs.frozen(kw_only=True)
class Exposed:
    """An exposure, with the SHA-256 of its credential."""

    exposure: Exposure
    digest: str


@attrs.frozen(kw_only=True)
class Route:
    """How to reach another host."""

    url: str
    token: str = attrs.field(repr=False)
    ca_certs: str

    @property
    def is_embedded(self) -> bool:
        """Whether it leads to one owner's private socket, which goes with that process for good."""
        return re.fullmatch(r"unix://.*/owners/[^/]+/socket", self.url) is not None


@attrs.frozen(kw_only=True)
class Leaving:
    """One move of a sandbox to another host."""

    move: str = attrs.field(validator=_WORD)
    to: Route

    def side_chain(self, sandbox: str) -> str:
        """Return the audit chain for what the old host records once the log has moved on."""
        return f"{sandbox}.{self.move[:8]}"


@attrs.frozen(kw_only=True)
class Stored:
    """A sandbox's copy in a replicated store.

    Attributes:
        leases: It is this sandbox's to replace while it bears one of these. A move adds one, and
            the next write puts the last in force, which shuts the old host out.
        at: The time of the state in it, or None if there is no copy yet.
        guest: What `guest_key` was then. `settings` is likewise of `settings_key`.
    """

    store: str
    leases: tuple[str, ...] = attrs.field(validator=attrs.validators.min_len(1))
    at: float | None = None
    guest: str = ""
    settings: str = ""

    def handed_over(self, move: str) -> Self:
        return attrs.evolve(self, leases=(*self.leases[-MAX_LAYERS:], move), settings="")


@attrs.frozen(kw_only=True)
class Mirror:
    """Which version of a store's `key` an image, checkpoint or volume is, or was changed from."""

    store: str
    key: str
    at: float
    signature: str

    def files(self) -> list[str]:
        return []


@attrs.frozen(kw_only=True)
class Release:
    """What has left a home, which its store has yet to learn: a sandbox, or else a `mirror`."""

    store: str
    sandbox: str | None = None
    leases: tuple[str, ...] = ()
    moved_to: str | None = None
    mirror: Mirror | None = None

    def files(self) -> list[str]:
        return []


@attrs.frozen(kw_only=True)
class Inherited(KeptOptions):
    """What a sandbox has from its options or its parent, rather than from a snapshot.

    Attributes:
        accel: The accelerator that was asked for, which a reboot asks for again.
        arrived_by: The move that brought it, or its ancestor, to this host.
        parent: The id of the sandbox that it is a fork of, or of the checkpoint that it began as.
    """

    expires_at: float | None
    accel: str
    network: Network = attrs.Factory(Network)
    arrived_by: str | None = attrs.field(default=None, validator=_WORD)
    parent: str | None = attrs.field(default=None, validator=_WORD)

    def keeping(self, options: Options) -> Self:
        """Return a copy with what `options` gives replaced. A new `ttl` counts from now."""
        given = {name: None if value == NEVER else value for name, value in options.given().items()}
        changes: dict[str, Any] = {name: given[name] for name in given.keys() & kept(self)}
        if "ttl" in given:
            changes["expires_at"] = given["ttl"] and time.time() + given["ttl"]
        return attrs.evolve(self, **changes)


@attrs.frozen(kw_only=True)
class Manifest(Inherited):
    """One sandbox. The last layer of each disk is its own and writable.

    Attributes:
        memory: The base of its RAM. A guest that has run since it booted or arrived has none.
        changes: While it is asleep, the pages that differ from the base.
        memory_digest: The base's digest in format 1, which has none in its name.
        flushed: Whether it is asleep with nothing in its memory that its volumes lack.
        leaving: A move that may have handed it over. Until that is known, it must not run here.
        evicted: Whether some of its files are only in the replicated store. Otherwise it is None,
            which the first release takes in a move.
    """

    id: str = attrs.field(validator=_name)
    name: str = attrs.field(validator=_name)
    owner: str = attrs.field(validator=_WORD)
    state: State
    reason: str = ""
    epoch: str
    created_at: float
    image: str
    defaults: Defaults
    hardware: Hardware
    disks: tuple[Disk, ...]
    memory: str | None = attrs.field(validator=_BASE)
    changes: str | None = attrs.field(default=None, validator=_PAGES)
    memory_digest: str | None = None
    saved: str | None = attrs.field(validator=_FILE)
    exposures: tuple[Exposed, ...] = ()
    leaving: Leaving | None = None
    flushed: bool | None = None
    stored: Stored | None = None
    evicted: bool | None = None

    def __attrs_post_init__(self) -> None:
        _check_slots(self.disks)

    @classmethod
    def new(cls, id: str, name: str, owner: str, inherited: Inherited, origin: Snapshot) -> Self:
        """Return a new sandbox's manifest. For now it names the files of `origin`."""
        return cls(
            **{field: getattr(inherited, field) for field in attrs.fields_dict(Inherited)},
            id=id,
            name=name,
            owner=owner,
            state=State.CREATING,
            epoch=new_id(),
            created_at=time.time(),
            image=origin.image,
            defaults=origin.defaults,
            hardware=origin.hardware,
            disks=origin.disks,
            memory=origin.memory,
            changes=origin.changes,
            saved=origin.saved,
        )

    def with_guest_of(self, other: "Manifest") -> Self:
        """Return a copy that has the files of a guest which is running already."""
        return attrs.evolve(
            self,
            epoch=other.epoch,
            hardware=other.hardware,
            disks=other.disks,
            memory=other.memory,
            changes=other.changes,
            saved=other.saved,
        )

    def without_memory(self) -> Self:
        return attrs.evolve(self, memory=None, changes=None, memory_digest=None, saved=None)

    @property
    def has_leases(self) -> bool:
        return any(disk.leased for disk in self.disks)

    @property
    def durable(self) -> bool:
        """Whether it holds data that must survive a power loss."""
        return self.persistent or self.has_leases

    @property
    def guest_key(self) -> str:
        """Differs whenever the memory or disks do. It is "" while they may be changing."""
        is_still = self.state in (State.ASLEEP, State.STOPPED, State.FAILED)
        return f"{self.epoch} {self.saved} {self.changes}" if is_still else ""

    @property
    def settings_key(self) -> str:
        kept = [
            getattr(self, name) for name in attrs.fields_dict(Inherited) if name != "arrived_by"
        ]
        sizes = [disk.size for disk in self.disks]
        text = json.dumps(codec.dump([kept, self.name, self.defaults, sizes]), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()

    @property
    def is_stored(self) -> bool:
        """Whether its stored copy lacks nothing."""
        stored = self.stored
        if stored is None or not stored.guest or stored.guest != self.guest_key:
            return False
        return stored.settings == self.settings_key

    def own_files(self) -> list[str]:
        """Return the files that its guest writes to, which no other folder may share."""
        return [disk.layers[-1] for disk in self.disks]

    def expired(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at

    def files(self) -> list[str]:
        saved = filter(None, (self.memory, self.changes, self.saved))
        return [*self.hardware.files(), *_layers(self.disks), *saved]


@attrs.frozen(kw_only=True)
class Volume:
    """A named filesystem. While `lease` names a sandbox, the newest data is in that sandbox.

    Attributes:
        lease_slot: Which of that sandbox's disks it is.
        unflushed: Whether its last writer ended without writing out its caches.
        last_writer: The id of that sandbox.
    """

    name: str = attrs.field(validator=_name)
    size: int = attrs.field(validator=_between(1, MAX_DISK))
    layers: tuple[str, ...] = attrs.field(
        validator=[_FILE, attrs.validators.min_len(1), attrs.validators.max_len(MAX_LAYERS)]
    )
    created_at: float
    lease: str | None = attrs.field(default=None, validator=_name)
    tenant: str | None = attrs.field(default=None, validator=_name)
    lease_slot: int | None = None
    unflushed: bool = False
    last_writer: str | None = None

    def files(self) -> list[str]:
        return list(self.layers)


@attrs.frozen(kw_only=True)
class Departure:
    """Where a sandbox has gone, for the clients that still look for it here."""

    name: str
    tenant: str | None
    leaving: Leaving
    at: float

    def files(self) -> list[str]:
        return []


def format_of(record: object) -> int:
    """Return the oldest format that says all of a record."""
    if isinstance(record, Image):
        is_plain = is_name(record.name) and not (record.tenant or record.defaults.config)
        return 1 if is_plain else FORMAT
    return FORMAT if isinstance(record, Manifest | Snapshot) else 1
