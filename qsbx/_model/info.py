"""What a host tells its callers about the things in it. Sizes are bytes; times are Unix times."""

import attrs

from .image_config import ImageConfig
from .network import DEFAULT_CONNECTIONS, DEFAULT_LOOKUPS, UNLIMITED, Bridge
from .options import KeptOptions, kept
from .records import Image, Manifest, Snapshot
from .states import State


@attrs.frozen(kw_only=True)
class MountInfo:
    """A disk besides the root. `volume` is None for a clone's private copy of a volume."""

    path: str
    volume: str | None
    read_only: bool
    size: int


@attrs.frozen(kw_only=True)
class SandboxInfo(KeptOptions):
    """A sandbox as it was at one moment.

    Attributes:
        reason: Why it is in `state`, when nobody asked for that. While it runs, what is wrong
            with it: that it does not answer, or has refused a setting.
        pid: The QEMU process, if there is one.
        confinement: The layers that are in force on that process.
        accel: "kvm" or "tcg".
        nested: Whether the guest can run KVM itself.
        secrets: Their names.
        bandwidth: Bytes a second, or None for no limit.
        tenant: The tenant whose token made it, or made its parent.
        entrypoint: The command that it runs at each boot, or None.
        parent: The id of the sandbox that it is a fork of, or of the checkpoint that it began as.
        stored_at: The time of the state that the replicated store has, or None if it has none.
        is_stored: Whether that copy lacks nothing.
        store_problem: Why it cannot be stored at present, or "".
        evicted: Whether it must be fetched from the store before it can run.
    """

    id: str
    name: str
    state: State
    reason: str
    image: str
    cpus: int
    memory: int
    disk: int
    accel: str
    user: str
    workdir: str
    created_at: float
    expires_at: float | None
    volumes: tuple[MountInfo, ...]
    pid: int | None
    confinement: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    secrets: tuple[str, ...] = ()
    private_network: str | None = None
    extra_hosts: dict[str, str] = attrs.Factory(dict)
    max_connections: int = DEFAULT_CONNECTIONS
    max_lookups: int = DEFAULT_LOOKUPS
    bandwidth: int | None = None
    bridge: Bridge | None = None
    cpu_model: str | None = None
    nested: bool = False
    entrypoint: str | None = None
    parent: str | None = None
    stored_at: float | None = None
    is_stored: bool = False
    store_problem: str = ""
    evicted: bool = False

    @property
    def full_name(self) -> str:
        """Its name as the operator gives it: `TENANT/NAME` if it is a tenant's."""
        return self.name if self.tenant is None else f"{self.tenant}/{self.name}"


@attrs.frozen(kw_only=True)
class HostInfo:
    """A host's machine, and the limits that it was opened with. None is no limit.

    Attributes:
        accel: What `accel="auto"` takes here: "kvm" or "tcg".
        disk: The size of the home's filesystem.
    """

    accel: str
    cpus: int
    memory: int
    memory_available: int
    disk: int
    disk_free: int
    max_running: int | None
    max_memory: int | None
    draining: bool


@attrs.frozen(kw_only=True)
class ImageInfo:
    """An image. `digest` covers its root filesystem.

    Attributes:
        tenant: Whose it is. None is the operator's, which every tenant can use.
        id: Docker's id for it, if it was an OCI image.
        digests: Those of its OCI manifests and indexes, as after the @ in a name.
    """

    name: str
    digest: str
    arch: str
    size: int
    created_at: float
    tenant: str | None = None
    id: str | None = None
    digests: tuple[str, ...] = ()


@attrs.frozen(kw_only=True)
class ImageDetails(ImageInfo):
    """An image with its configuration."""

    user: str
    workdir: str
    env: dict[str, str]
    config: ImageConfig


@attrs.frozen(kw_only=True)
class DiskUse:
    """What one thing takes of the host's disk. Things share files, so only `counted` adds up.

    Attributes:
        kind: "runtime", "image", "template", "volume", "checkpoint", "sandbox", "audit" or "other".
        size: All its files.
        own: Those that nothing else has, which removing it frees.
        counted: Those that nothing before it in the list has.
    """

    kind: str
    name: str
    tenant: str | None
    size: int
    own: int
    counted: int


@attrs.frozen(kw_only=True)
class Checkpoint:
    """A checkpoint. One without a name goes when its `sandbox` is destroyed.

    `disk` is the size of its root disk and volumes together.
    """

    id: str
    name: str | None
    sandbox: str | None
    image: str
    memory: int
    created_at: float
    cpus: int
    disk: int
    tenant: str | None

    @property
    def full_name(self) -> str:
        """Its name as the operator gives it: `TENANT/NAME` if it is a tenant's. Or else its id."""
        prefix = "" if self.tenant is None else f"{self.tenant}/"
        return self.id if self.name is None else prefix + self.name


@attrs.frozen(kw_only=True)
class VolumeInfo:
    """A volume. `used` is what it takes on the host, and `sandbox` the id of its writer.

    Attributes:
        unflushed: Whether its last writer ended without writing out its caches, so that the
            newest files may be missing or incomplete.
    """

    name: str
    size: int
    used: int
    sandbox: str | None
    created_at: float
    tenant: str | None
    unflushed: bool = False

    @property
    def full_name(self) -> str:
        """Its name as the operator gives it: `TENANT/NAME` if it is a tenant's."""
        return self.name if self.tenant is None else f"{self.tenant}/{self.name}"


@attrs.frozen(kw_only=True)
class Removal:
    """What `destroy` or `gc` removed and kept, as entries such as "volume data".

    Attributes:
        freed: The host disk space that was given back.
    """

    removed: tuple[str, ...] = ()
    kept: tuple[str, ...] = ()
    freed: int = 0


@attrs.frozen(kw_only=True)
class Check:
    """One finding of `qsbx.diagnose`. `status` is "ok", "warning" or "error"."""

    name: str
    status: str
    detail: str
    fix: str = ""


def sandbox_info(
    manifest: Manifest, pid: int | None, confinement: tuple[str, ...] = (), store_problem: str = ""
) -> SandboxInfo:
    network = manifest.network
    return SandboxInfo(
        id=manifest.id,
        name=manifest.name,
        state=manifest.state,
        reason=manifest.reason,
        image=manifest.image,
        cpus=manifest.hardware.cpus,
        memory=manifest.hardware.memory,
        disk=manifest.disks[0].size,
        accel=manifest.hardware.accel,
        user=manifest.defaults.user,
        workdir=manifest.defaults.workdir,
        created_at=manifest.created_at,
        expires_at=manifest.expires_at,
        volumes=tuple(
            MountInfo(path=disk.path, volume=disk.volume, read_only=disk.read_only, size=disk.size)
            for disk in manifest.disks[1:]
        ),
        pid=pid,
        confinement=confinement,
        allow=network.allow,
        secrets=tuple(network.secrets),
        private_network=network.private_network,
        extra_hosts=dict(network.extra_hosts),
        max_connections=network.max_connections,
        max_lookups=network.max_lookups,
        bandwidth=None if network.bandwidth == UNLIMITED else network.bandwidth,
        bridge=network.bridge,
        cpu_model=manifest.hardware.named_cpu,
        nested=manifest.hardware.nested,
        entrypoint=str(manifest.defaults.entrypoint or "") or None,
        parent=manifest.parent,
        stored_at=manifest.stored.at if manifest.stored else None,
        is_stored=manifest.is_stored,
        store_problem=store_problem,
        evicted=bool(manifest.evicted),
        **kept(manifest),
    )


def image_info(image: Image) -> ImageInfo:
    return ImageInfo(
        name=image.name,
        digest=image.digest,
        arch=image.arch,
        size=image.size,
        created_at=image.created_at,
        tenant=image.tenant,
        id=image.id,
        digests=image.digests,
    )


def image_details(image: Image) -> ImageDetails:
    return ImageDetails(
        **attrs.asdict(image_info(image), recurse=False),
        user=image.defaults.user,
        workdir=image.defaults.workdir,
        env=dict(image.defaults.env),
        config=image.defaults.config or ImageConfig(),
    )


def checkpoint_info(snapshot: Snapshot) -> Checkpoint:
    return Checkpoint(
        id=snapshot.id,
        name=snapshot.name,
        sandbox=snapshot.sandbox,
        image=snapshot.image,
        memory=snapshot.hardware.memory,
        created_at=snapshot.created_at,
        cpus=snapshot.hardware.cpus,
        disk=sum(disk.size for disk in snapshot.disks),
        tenant=snapshot.tenant,
    )
