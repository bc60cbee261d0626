"""The names that `qsbx` exports."""

from ._api.audit import Audit
from ._api.contents import FileStream
from ._api.files import Files
from ._api.host import Host
from ._api.process import Process
from ._api.sandbox import Sandbox
from ._api.shell import Shell
from ._api.stored import Checkpoints, Images, Volumes
from ._api.streams import InputStream, OutputStream
from ._api.tokens import Tokens
from ._model.audit import AuditEntry, AuditFinding, AuditReport
from ._model.errors import (
    AlreadyExists,
    BootError,
    BuildError,
    CapacityError,
    CommandFailed,
    ConnectionRefused,
    EmulationWarning,
    Error,
    HostUnreachable,
    InUse,
    InvalidOption,
    LimitExceeded,
    MigrationFailed,
    NotFound,
    NotRunning,
    OutcomeUnknown,
    OutputLost,
    PermissionDenied,
    ProtocolError,
    SandboxGone,
    StaleHandle,
    StorageError,
    printable,
)
from ._model.events import (
    Arrived,
    CommandEnded,
    ConnectionClosed,
    ConnectionDenied,
    ConnectionEvent,
    ConnectionFailed,
    ConnectionOpened,
    Departed,
    Event,
    EventsLost,
    Lookup,
    PolicyChanged,
    Progress,
    RequestDenied,
    Requested,
    RequestFailed,
    SecretUsed,
    StateChanged,
)
from ._model.info import Check, Checkpoint, ImageInfo, MountInfo, Removal, SandboxInfo, VolumeInfo
from ._model.migration import Drained, Migration
from ._model.network import Bridge, Secret
from ._model.options import ForkOptions, Mount, SandboxOptions, ShapeOptions, UpdateOptions
from ._model.records import Exposure
from ._model.results import Exit, FileInfo, Output, ProcessInfo, Result, Transfer
from ._model.seam import Scope
from ._model.states import State
from ._model.tokens import NewToken, Quota, TokenInfo
from ._model.units import format_size
from ._model.watching import GuestProcess, OpenConnection, Peek, RunningCommand, Stats
from ._net.stream import Connection
from ._open import connect, diagnose, open_host, open_sandbox
from ._serve import Server, local_url, open_server

__all__ = [
    "AlreadyExists",
    "Arrived",
    "Audit",
    "AuditEntry",
    "AuditFinding",
    "AuditReport",
    "BootError",
    "Bridge",
    "BuildError",
    "CapacityError",
    "Check",
    "Checkpoint",
    "Checkpoints",
    "CommandEnded",
    "CommandFailed",
    "Connection",
    "ConnectionClosed",
    "ConnectionDenied",
    "ConnectionEvent",
    "ConnectionFailed",
    "ConnectionOpened",
    "ConnectionRefused",
    "Departed",
    "Drained",
    "EmulationWarning",
    "Error",
    "Event",
    "EventsLost",
    "Exit",
    "Exposure",
    "FileInfo",
    "FileStream",
    "Files",
    "ForkOptions",
    "GuestProcess",
    "Host",
    "HostUnreachable",
    "ImageInfo",
    "Images",
    "InUse",
    "InputStream",
    "InvalidOption",
    "LimitExceeded",
    "Lookup",
    "Migration",
    "MigrationFailed",
    "Mount",
    "MountInfo",
    "NewToken",
    "NotFound",
    "NotRunning",
    "OpenConnection",
    "OutcomeUnknown",
    "Output",
    "OutputLost",
    "OutputStream",
    "Peek",
    "PermissionDenied",
    "PolicyChanged",
    "Process",
    "ProcessInfo",
    "Progress",
    "ProtocolError",
    "Quota",
    "Removal",
    "RequestDenied",
    "RequestFailed",
    "Requested",
    "Result",
    "RunningCommand",
    "Sandbox",
    "SandboxGone",
    "SandboxInfo",
    "SandboxOptions",
    "Scope",
    "Secret",
    "SecretUsed",
    "Server",
    "ShapeOptions",
    "Shell",
    "StaleHandle",
    "State",
    "StateChanged",
    "Stats",
    "StorageError",
    "TokenInfo",
    "Tokens",
    "Transfer",
    "UpdateOptions",
    "VolumeInfo",
    "Volumes",
    "connect",
    "diagnose",
    "format_size",
    "local_url",
    "open_host",
    "open_sandbox",
    "open_server",
    "printable",
]
