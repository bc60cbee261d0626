"""The names that `qsbx` exports. `X as X` tells type checkers that an import is one."""

from ._api.audit import Audit as Audit
from ._api.contents import FileStream as FileStream
from ._api.files import Files as Files
from ._api.host import Host as Host
from ._api.interpreter import Interpreter as Interpreter
from ._api.pool import Pool as Pool
from ._api.process import Process as Process
from ._api.sandbox import Sandbox as Sandbox
from ._api.shell import Shell as Shell
from ._api.stored import Checkpoints as Checkpoints, Images as Images, Volumes as Volumes
from ._api.streams import InputStream as InputStream, OutputStream as OutputStream
from ._api.syncing.handle import Sync as Sync
from ._api.tokens import Tokens as Tokens
from ._model.audit import (
    AuditEntry as AuditEntry,
    AuditFinding as AuditFinding,
    AuditReport as AuditReport,
)
from ._model.errors import (
    AlreadyExists as AlreadyExists,
    BootError as BootError,
    BuildError as BuildError,
    CapacityError as CapacityError,
    CommandFailed as CommandFailed,
    ConnectionRefused as ConnectionRefused,
    EmulationWarning as EmulationWarning,
    Error as Error,
    HostUnreachable as HostUnreachable,
    InUse as InUse,
    InvalidOption as InvalidOption,
    KernelDied as KernelDied,
    LimitExceeded as LimitExceeded,
    MigrationFailed as MigrationFailed,
    NotFound as NotFound,
    NotReady as NotReady,
    NotRunning as NotRunning,
    OutcomeUnknown as OutcomeUnknown,
    OutputLost as OutputLost,
    PermissionDenied as PermissionDenied,
    ProtocolError as ProtocolError,
    SandboxGone as SandboxGone,
    StaleHandle as StaleHandle,
    StorageError as StorageError,
    StoreUnavailable as StoreUnavailable,
    UnflushedVolumeWarning as UnflushedVolumeWarning,
    printable as printable,
)
from ._model.events import (
    Arrived as Arrived,
    CommandEnded as CommandEnded,
    ConnectionClosed as ConnectionClosed,
    ConnectionDenied as ConnectionDenied,
    ConnectionEvent as ConnectionEvent,
    ConnectionFailed as ConnectionFailed,
    ConnectionOpened as ConnectionOpened,
    Departed as Departed,
    Event as Event,
    EventsLost as EventsLost,
    Lookup as Lookup,
    Persisted as Persisted,
    PolicyChanged as PolicyChanged,
    Progress as Progress,
    Recovered as Recovered,
    RequestDenied as RequestDenied,
    Requested as Requested,
    RequestFailed as RequestFailed,
    SecretUsed as SecretUsed,
    SignedIn as SignedIn,
    SignedOut as SignedOut,
    StateChanged as StateChanged,
    StoreChanged as StoreChanged,
    Timed as Timed,
)
from ._model.image_config import Healthcheck as Healthcheck, ImageConfig as ImageConfig
from ._model.info import (
    Check as Check,
    Checkpoint as Checkpoint,
    DiskUse as DiskUse,
    HostInfo as HostInfo,
    ImageDetails as ImageDetails,
    ImageInfo as ImageInfo,
    MountInfo as MountInfo,
    Removal as Removal,
    SandboxInfo as SandboxInfo,
    VolumeInfo as VolumeInfo,
)
from ._model.migration import Drained as Drained, Migration as Migration
from ._model.network import Bridge as Bridge, Secret as Secret
from ._model.options import (
    ForkOptions as ForkOptions,
    Mount as Mount,
    PoolOptions as PoolOptions,
    SandboxOptions as SandboxOptions,
    ShapeOptions as ShapeOptions,
    UpdateOptions as UpdateOptions,
)
from ._model.records import Exposure as Exposure
from ._model.references import parse_image_name as parse_image_name
from ._model.results import (
    CellError as CellError,
    CellResult as CellResult,
    Display as Display,
    Exit as Exit,
    FileInfo as FileInfo,
    HealthReport as HealthReport,
    Output as Output,
    ProcessInfo as ProcessInfo,
    Result as Result,
    Transfer as Transfer,
)
from ._model.states import State as State
from ._model.storing import StoredItem as StoredItem, StoreInfo as StoreInfo
from ._model.syncing import Conflict as Conflict, FileChange as FileChange
from ._model.tokens import NewToken as NewToken, Quota as Quota, TokenInfo as TokenInfo
from ._model.transport import Scope as Scope
from ._model.units import (
    format_size as format_size,
    parse_duration as parse_duration,
    parse_size as parse_size,
)
from ._model.watching import (
    GuestProcess as GuestProcess,
    OpenConnection as OpenConnection,
    Peek as Peek,
    RunningCommand as RunningCommand,
    Stats as Stats,
)
from ._net.stream import Connection as Connection
from ._open import (
    check_options as check_options,
    connect as connect,
    diagnose as diagnose,
    open_host as open_host,
    open_sandbox as open_sandbox,
)
from ._serve import Server as Server, open_server as open_server
from ._store.location import local_url as local_url
