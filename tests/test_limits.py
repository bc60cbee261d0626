"""docs/limits.md has the figures that the source has."""

import ast
import re
import types
from pathlib import Path

import pytest

from qsbx._model.names import check_name
from qsbx._model.units import GiB, KiB, MiB, TiB, parse_duration, parse_size
from qsbx_images import e2b_forms

ROOT = Path(__file__).parents[1]
PACKAGES = {"qsbx": ROOT / "qsbx", "agent": ROOT / "guest-agent" / "qsbx_agent"}
SIZES = {"KiB": KiB, "MiB": MiB, "GiB": GiB, "TiB": TiB}
UNITS = {**SIZES, "s": 1, "min": 60, "h": 3600, "days": 86400}
CITED = set()


def definitions(path):
    """Yield each name that a file gives a value or a default, with that expression."""
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Assign([ast.Tuple(names)], ast.Tuple(values)):
                yield from zip(map(ast.unparse, names), values, strict=True)
            case ast.Assign([name], value) | ast.AnnAssign(name, _, ast.expr() as value):
                yield ast.unparse(name), value
            case ast.FunctionDef(name, args) | ast.AsyncFunctionDef(name, args):
                given = [*zip(args.kwonlyargs, args.kw_defaults, strict=True)]
                given += zip(args.args[::-1], args.defaults[::-1], strict=False)
                yield from ((f"{name}({arg.arg})", value) for arg, value in given if value)
            case ast.Call(_, [ast.Constant(str(flag))], keywords):
                yield from ((flag, each.value) for each in keywords if each.arg == "default")


def of(module, names):
    """Return constants. They are read, not imported, as some modules need a framework."""
    package = "agent" if module.startswith("agent/") else "qsbx"
    path = PACKAGES[package] / f"{module.removeprefix('agent/')}.py"
    found = dict(definitions(path))
    CITED.update((path, name) for name in names.split())
    scope = {**SIZES, "Bounds": types.SimpleNamespace, "total": 1 << 60}  # A guest's memory.
    for name in names.split():  # One may be defined by those before it.
        scope[name] = eval(ast.unparse(found[name]), scope)
    return [as_number(scope[name]) for name in names.split()]


def as_number(value):
    if not isinstance(value, str):
        return value
    return parse_size(value) if value.endswith("B") else parse_duration(value)


def longest_name():
    length = 0
    with pytest.raises(ValueError, match="not a valid"):
        while check_name("a" * (length + 1), "sandbox") and length < 1000:
            length += 1
    return length


(PENDING,), (RESERVE,) = of("agent/wire", "MAX_PENDING"), of("_channel/channel", "_OWNER_RESERVE")
(CALLS,), (LAYERS,) = of("_remote/messages", "MAX_CALLS"), of("_model/records", "MAX_LAYERS")
PING, SILENT_PINGS = of("_remote/wire", "PING_SECONDS _SILENT_PINGS")
CALLER, GUEST, DEPTH = of("_audit/fields", "CALLER GUEST _MAX_DEPTH")

# For each row, the constants in the order of its figures.
FIGURES = {
    "CPUs": of("_model/options", "DEFAULT_CPUS MAX_CPUS"),
    "Memory": of("_model/options", "DEFAULT_MEMORY MIN_MEMORY MAX_MEMORY"),
    "A disk or volume": of("_model/options", "DEFAULT_DISK MIN_DISK MAX_DISK"),
    "Time to live, unless persistent": of("_model/options", "DEFAULT_TTL"),
    "Time idle": of("_model/options", "DEFAULT_IDLE"),
    "Volumes in a sandbox": of("_model/options", "MAX_VOLUMES"),
    "Forks in one call; spares in a pool": of("_model/options", "MAX_FORKS MAX_SPARES"),
    "A name": [longest_name()],
    "`entrypoint`; its time to end": [
        *of("_model/image_config", "MAX_ENTRYPOINT"),
        *of("agent/service", "_STOP_SECONDS"),
    ],
    "Any duration": of("_model/units", "MAX_YEARS"),
    "`env`, or `labels`": of("_model/checks", "MAX_TEXT"),
    "`ssh_keys`": of("_model/keys", "MAX_KEYS _MAX_LINE _MAX_TEXT"),
    "`user_data`": [
        *of("_model/userdata", "MAX_USER_DATA"),
        *of("_machine/provisioning", "_SECONDS"),
    ],
    "A cold boot; any other step of QEMU's": of("_machine/vm", "BOOT_SECONDS STEP_SECONDS"),
    "Services starting; stopping": of(
        "_machine/vm", "_SERVICES_START_SECONDS _SERVICES_STOP_SECONDS"
    ),
    "Silence of a guest": [
        *of("_machine/supervision", "SILENCE_SECONDS"),
        *of("_machine/power", "GREETING_SECONDS"),
    ],
    "A guest taking its settings at a wake or update": of(
        "_machine/configuring", "CONFIGURE_SECONDS"
    ),
    "A guest flushing its volumes at its end": [
        *of("_machine/vm", "SYNC_SECONDS"),
        *of("_qemu/watchdog", "FLUSH_SECONDS"),
    ],
    "A call that waits for no program, such as a file's `stat`": of(
        "_machine/timeouts", "CALL_SECONDS TREE_SECONDS"
    ),
    "What a guest says keeps it awake": of("_machine/activity", "MAX_REASONS _MAX_REASON"),
    "A sandbox's disk traffic in a second": of(
        "_qemu/settings", "DEFAULT_DISK_BANDWIDTH DEFAULT_DISK_IOPS"
    ),
    "A QEMU that has a cgroup, beyond its guest's size": of(
        "_qemu/cgroups", "_SPARE_CPUS _OVERHEAD _SPARE_THREADS"
    ),
    "Free disk, at least": of("_machine/capacity", "DISK_FLOOR"),
    "Free disk to put a guest to sleep, beyond its changed pages": of(
        "_machine/capacity", "DISK_RESERVE"
    ),
    "Available memory, at least": of("_machine/capacity", "MEMORY_FLOOR _MEMORY_SHARE"),
    "Changed pages kept apart from a base": of(
        "_store/memory", "OWN_LIMIT SHARED_LIMIT _COPY_RATIO HIGHEST_LIMIT"
    ),
    "QEMUs started ahead": of("_machine/standbys", "MAX_STANDBYS"),
    "Templates": of("_machine/template_cache", "DEFAULT_LIMIT"),
    "A console's or QEMU's log": of("_qemu/watchdog", "_LOG_LIMIT"),
    "Events waiting for a subscriber": of("_host/bus", "_MAX_QUEUED"),
    "Saved device state": of("_qemu/device_state", "MAX_STATE"),
    "Calls waiting for one guest": [PENDING - RESERVE],
    "Clean-ups waiting behind those calls": of("_channel/channel", "_MAX_DEFERRED"),
    "Frames that a guest has not read": of("_channel/channel", "_MAX_UNSENT"),
    "Data of ended calls that a guest has not read": of("_channel/channel", "_MAX_ABANDONED"),
    "Streams of a guest that move in large chunks": of("agent/buffers", "_MAX_BUSY_STREAMS"),
    "A message to or from a guest": of("agent/frames", "MAX_PAYLOAD"),
    "In a message from a guest": [
        *of("_model/packed", "MAX_GUEST_VALUES"),
        *of("_model/traffic", "MAX_OUTBOUND_REQUESTS"),
    ],
    "[Useless frames](protocol.md#a-guest-that-lies) from a guest": of(
        "_channel/waste", "MAX_WASTE MAX_WASTE_PER_SECOND"
    ),
    "A guest's delay in enforcing that": of("_machine/timeouts", "ALLOWANCE_SECONDS LATE_SECONDS"),
    "Commands whose timeouts the host watches": of("_machine/timeouts", "MAX_TIMED"),
    "A command's text": of("_api/running", "MAX_COMMAND"),
    "One word of a command that is a list": [128 * KiB],  # MAX_ARG_STRLEN
    "Each stream in a result": of("_api/running", "DEFAULT_MAX_OUTPUT"),
    "Memory of all commands": of("agent/cgroups", "_HEADROOM"),
    "Processes and threads of one command": of("agent/cgroups", "self.max_processes"),
    "Commands at once; open shells": of("agent/commands", "_MAX_PROCESSES _MAX_SHELLS"),
    "Output budget": of("agent/cgroups", "self.output_budget"),
    "Unread output of one stream": of("agent/replay", "MIN_CAPACITY MAX_CAPACITY"),
    "Waiting for a full stream's first reader": of("agent/pipes", "_FIRST_READER_SECONDS"),
    "Readers of one stream; writes waiting for one stdin": of(
        "agent/pipes", "_MAX_READERS _MAX_QUEUED_WRITES"
    ),
    "Finished processes remembered": of("agent/commands", "_MAX_FINISHED"),
    "Waiting for killed processes that are stuck in the kernel": of(
        "agent/process", "_REAP_SECONDS"
    ),
    "A shell's saved state": of("agent/shells", "_MAX_STATE"),
    "A read; a download": of("_api/files", "read_bytes(max_size) download(max_size)"),
    "A listing or a download's tree": [
        *of("_api/listing", "MAX_ENTRIES MAX_PATH_BYTES"),
        *of("_api/trees/copying", "MAX_DEPTH"),
    ],
    "What one copy deletes": of("_api/listing", "MAX_ENTRIES"),
    "`exclude`": of("_api/patterns", "MAX_PATTERNS"),
    "The `attributes` of a file; their number": [
        *of("agent/wire", "MAX_ATTRIBUTES"),
        *of("agent/files", "_MAX_ATTRIBUTE_NAMES"),
    ],
    "A copied file's extended attributes; its ranges of data": of(
        "agent/scanning", "MAX_XATTRS MAX_EXTENTS"
    ),
    "Copied folders that a guest remembers; local folders for each": of(
        "agent/trees", "_MAX_FOLDERS _MAX_PARTNERS"
    ),
    "Open transfers": of("agent/files", "_MAX_TRANSFERS"),
    "File operations at work": of("agent/workers", "_MAX_THREADS"),
    "A local file given for an option": of("_text", "MAX_BYTES"),
    "Open watches and syncs; a watch's unread changes": of(
        "agent/watching", "_MAX_WATCHES _MAX_BACKLOG"
    ),
    "A synced folder": [*of("_api/listing", "MAX_ENTRIES"), *of("_api/trees/copying", "MAX_DEPTH")],
    "What write-back adds": [
        *of("_api/sandbox", "sync(max_size)"),
        *of("_api/syncing/guard", "MIN_FREE MIN_FREE_INODES"),
    ],
    "Patterns in all `.gitignore` files; in one that comes home": [
        *of("_api/syncing/ignoring", "MAX_IGNORED_LINES"),
        *of("_api/patterns", "MAX_PATTERNS"),
        *of("agent/wire", "FIRST_CHUNK"),
    ],
    "Listed conflicts": of("_api/syncing/conflicts", "MAX_CONFLICTS"),
    "Tries at a file that keeps changing": of("_api/syncing/merging", "MAX_TRIES"),
    "Versions of a file that are recognised after a restore": of(
        "_api/syncing/versions", "MAX_PAST"
    ),
    "The last flush of a cancelled sync": of("_api/syncing/opening", "LAST_FLUSH_SECONDS"),
    "Running kernels; open interpreters": of("agent/kernels", "_MAX_KERNELS _MAX_HANDLES"),
    "A kernel's start; its heeding an interrupt": of(
        "agent/kernel", "START_SECONDS INTERRUPT_SECONDS"
    ),
    "A cell's code": of("_api/running", "MAX_COMMAND"),
    "One message of a cell; its unread output": [
        *of("agent/zmtp", "MAX_MESSAGE"),
        *of("agent/cell", "MAX_UNREAD"),
    ],
    "A cell's results": of("_api/cell_output", "MAX_RESULTS MAX_RESULT_BYTES"),
    "Open outgoing connections": of("_model/network", "DEFAULT_CONNECTIONS MAX_CONNECTIONS"),
    "Open and resting connections at the default; the resting of all sandboxes": of(
        "_model/network", "MAX_CONNECTIONS"
    ),
    "Lookups a second that reach the resolver": of("_model/network", "DEFAULT_LOOKUPS MAX_LOOKUPS"),
    "Outgoing connections' bytes a second": of("_model/network", "MIN_BANDWIDTH"),
    "New lookups and connections a second, with the denied": of(
        "_machine/egress", "_REQUESTS_PER_SECOND"
    ),
    "Lookups, or connections, that wait": of("_net/gate", "_MAX_RESOLVING _MAX_WAITING"),
    "Answers to lookups that a guest has not taken": of("_machine/egress", "_MAX_UNREAD_ANSWERS"),
    "A lookup's wait for its turn": of("_net/lookups", "_LONGEST_WAIT"),
    "Resolving a name; dialling": [
        *of("_net/uplink", "RESOLVE_SECONDS LONGEST_DIAL_SECONDS DIAL_SECONDS"),
        *of("_net/way", "_MAX_ADDRESSES"),
    ],
    "Addresses of a name; its other records": [
        *of("_net/lookups", "_MAX_ADDRESSES"),
        *of("_net/records", "_MAX_BYTES"),
    ],
    "Silence of a UDP flow; datagrams that wait in the guest": [
        *of("_net/udp", "IDLE_SECONDS"),
        *of("agent/datagrams", "_MAX_QUEUED"),
    ],
    "Silence of a half-closed connection": of("_net/relay", "HALF_OPEN_SECONDS"),
    "Connections in the guest, in and out": of("agent/network", "_MAX_CONNECTIONS"),
    "Addresses that the guest remembers; names of each": of(
        "agent/names", "_MAX_NAMES _MAX_SHARING"
    ),
    "Connections through one `forward`": of("_api/network", "_MAX_FORWARDED"),
    "Rules, or pinned names": of("_model/rules", "MAX_RULES _MAX_RULE _MAX_ENTRIES"),
    "`ca_certs`; a bridge's nameservers": of("_model/network", "MAX_CA_BYTES MAX_NAMESERVERS"),
    "A checked HTTP head that is still unfinished": of("_net/host_filter", "MAX_HEAD"),
    "A checked TLS hello": of("_net/hello", "MAX_HELLO _MAX_RECORDS _MAX_NAMES"),
    "Secrets in a sandbox": of("_model/network", "MAX_SECRETS MAX_SECRET_BYTES"),
    "Placeholders in a request; credentials on a connection": of(
        "_net/secrets", "_MAX_USES _MAX_MASKED"
    ),
    "With secrets: unanswered requests on a connection; a response's head": of(
        "_net/responses", "_MAX_UNANSWERED _MAX_HEAD"
    ),
    "An image's name; its digests that are remembered": [
        *of("_model/references", "MAX_REFERENCE"),
        *of("_model/imaging", "MAX_DIGESTS"),
    ],
    "An image's labels, entrypoint and the like": of("_model/image_config", "MAX_CONFIG"),
    "Disk layers of a parent that an image shares": of("_host/assembly", "MAX_DEPTH"),
    "Layer caches of builds": of("_api/build_cache", "MAX_CACHES"),
    "An OCI image": [
        *of("_model/imaging", "MAX_OCI_LAYERS"),
        *of("_machine/builder_vm", "MAX_UNPACKED"),
    ],
    "A client's copy of an archive that is compressed or streamed": [
        *of("_machine/builder_vm", "MAX_UNPACKED"),
        *of("_machine/capacity", "DISK_FLOOR"),
    ],
    "An OCI archive": of("_images/oci", "_MAX_ENTRIES _MAX_HEADERS _MAX_HEADER"),
    "An OCI manifest, index or configuration": of("_images/oci", "MAX_DOCUMENT MAX_NESTING"),
    "An imported export": [*of("_store/archive", "_MAX_MEMBER"), LAYERS // 2],
    "A lane": of("_audit/chain", "segments segment_bytes"),
    "Guest events of one type and verdict": of("_audit/writer", "GUEST_BURST GUEST_PER_SECOND"),
    "A caller's entry": [CALLER.total, CALLER.text, CALLER.items, DEPTH],
    "A guest's entry": [GUEST.total, GUEST.text, GUEST.items],
    "Waiting for a chain's lock": of("_audit/folder", "LOCK_SECONDS"),
    "A syslog message": of("_audit/syslog", "MAX_MESSAGE"),
    "Problems, or notes, that verifying a chain lists": of("_audit/verify", "MAX_FINDINGS"),
    "Tokens; clients of one token or user": [
        *of("_model/tokens", "MAX_TOKENS"),
        *of("_remote/server", "MAX_SESSIONS"),
    ],
    "A token's life": of("_api/tokens", "create(ttl)"),
    "Connections to one URL": of("_remote/server", "MAX_CONNECTIONS"),
    "A handshake": [*of("_remote/messages", "HANDSHAKE_SECONDS"), *of("_http", "MAX_HEAD")],
    "A client's absence": of("_serve", "open_server(grace)"),
    "Silence of a link": [PING * (SILENT_PINGS + 1)],
    "Reconnecting": of("_open", "connect(reconnect)"),
    "A message": [*of("_remote/messages", "MAX_MESSAGE"), *of("_model/packed", "MAX_PEER_VALUES")],
    "A request that is not waited for": of("_remote/session", "_MAX_POSTED"),
    "One client's calls in progress": [
        CALLS // 2,
        CALLS,
        *of("_remote/session", "_MAX_HELD _MAX_STREAMS"),
    ],
    "Replies that a client has not read": of("_remote/session", "_MAX_HELD"),
    "Replies kept for a client that resumes": of("_remote/session", "_MAX_KEPT _MAX_KEPT_BYTES"),
    "Uploads of one client": of("_server/authoriser", "_MAX_UPLOADS"),
    "Exposed URLs of a sandbox; origins in `embed`": [
        *of("_model/records", "MAX_EXPOSURES"),
        *of("_model/exposure", "MAX_ORIGINS"),
    ],
    "Connections to the gateway": of(
        "_gateway/gateway", "_MAX_SHARED_CONNECTIONS _MAX_CONNECTIONS"
    ),
    "A request's head at the gateway": [
        *of("_http", "MAX_HEAD"),
        *of("_gateway/proxy", "_HEAD_SECONDS"),
    ],
    "Its connections": of("_web/listener", "MAX_CONNECTIONS"),
    "A request's head; a stall in a body or a reply": [
        *of("_http", "MAX_HEAD"),
        *of("_web/listener", "HEAD_SECONDS STALL_SECONDS"),
    ],
    "A body of JSON; each stream in a command's result": [
        *of("_web/replies", "MAX_JSON"),
        *of("_web/commands", "MAX_OUTPUT"),
    ],
    "A page": of("_web/replies", "DEFAULT_PAGE MAX_PAGE"),
    "E2B's files in one upload or listing; contexts of a sandbox": [
        *of("_web/e2b/files", "MAX_ENTRIES"),
        *of("_web/e2b/code", "MAX_CONTEXTS"),
    ],
    "E2B's access tokens that can sign a URL": of("_web/e2b/signatures", "MAX_SECRETS"),
    "The values in E2B's `chart` or `data`": [e2b_forms.MAX_VALUES],
    "E2B's polled watchers of a sandbox; events between polls; time between polls": of(
        "_web/e2b/watches", "MAX_WATCHERS MAX_WAITING UNPOLLED_SECONDS"
    ),
    "The console's link; its session; sessions of one token": of(
        "_host/sessions", "LINK_SECONDS SESSION_SECONDS MAX_SESSIONS"
    ),
    "A move": of("_api/migrating", "DEFAULT_TIMEOUT"),
    "Silence of the destination; of the source": [
        *of("_migration/sending", "SILENCE_SECONDS"),
        *of("_migration/arrival", "SILENCE_SECONDS"),
    ],
    "The record of where a sandbox went": of("_migration/next_hosts", "KEPT_SECONDS"),
    "An invitation that is not used": of("_host/retirement", "INVITATION_SECONDS"),
    "The record of a retired token": of("_host/tokens", "RETIRED_SECONDS"),
    "Asking next hosts whether sandboxes have ended": of(
        "_host/retirement", "WAIT_SECONDS REVIEW_SECONDS"
    ),
    "Retrying a revocation at another host": of("_migration/next_hosts", "RETRY_FOR_SECONDS"),
    "Moves followed during one call": of("_remote/router", "_MAX_MIGRATIONS"),
    "Storing a running sandbox": of("_open", "open_host(store_interval)"),
    "A lease; its renewal": of("_bucket/hosts", "LEASE_SECONDS RENEW_SECONDS"),
    "A small request to the store; a chunk's": of("_bucket/client", "_SMALL_SECONDS _BULK_SECONDS"),
    "A host waiting for the store as it opens; as it closes": of(
        "_replication/service", "OPEN_SECONDS CLOSE_SECONDS"
    ),
    "Free disk, beyond running guests' memory": of("_replication/eviction", "KEEP_FREE"),
    "One record in the store": of("_bucket/packing", "MAX_RECORD"),
    "Pages of a sandbox's last version that are not sent again": of("_bucket/pages", "MAX_KNOWN"),
    "Collecting the store; waiting for uploads in that": of(
        "_bucket/collection", "INTERVAL_SECONDS WAIT_SECONDS"
    ),
    "A call waiting for a fleet's recovery": of("fleet/_recovering", "WAIT_SECONDS"),
    "`qsbx mcp`: sandboxes; checkpoints": of(
        "integrations/_mcp/cli", "--max-sandboxes --max-checkpoints"
    ),
    "`qsbx mcp`: output in one reply": of("integrations/_mcp/session", "MAX_OUTPUT"),
    "`qsbx mcp`: images in one reply": [
        *of("integrations/_mcp/code", "MAX_IMAGES"),
        *of("integrations/_mcp/replies", "MAX_IMAGE"),
    ],
    "`qsbx mcp`: a command": of("integrations/_mcp/commands", "run(timeout) _MAX_SECONDS"),
    "`qsbx mcp`: a file; a message": [
        *of("integrations/_mcp/files", "_MAX_FILE"),
        *of("integrations/_mcp/cli", "_MAX_MESSAGE"),
    ],
    "Pydantic AI: a stream of output": of("integrations/pydantic_ai", "_MAX_OUTPUT"),
    "Deep Agents: a command": of("integrations/deepagents", "__init__(timeout)"),
}


def figures_in(cell):
    found = re.findall(rf"(\d(?:[\d,.]*\d)?)(?: ({'|'.join(UNITS)})\b)?", cell)
    return [float(number.replace(",", "")) * UNITS.get(unit, 1) for number, unit in found]


def test_each_figure_in_the_table_is_that_of_its_constant():
    lines = (ROOT / "docs" / "limits.md").read_text().splitlines()
    rows = [line.split("|")[1:3] for line in lines if line.startswith("| ")]
    written = [(what.strip(" †"), figures_in(limit)) for what, limit in rows]
    assert [row for row in written if row[1]] == list(FIGURES.items())


def test_each_public_maximum_is_in_the_table():
    paths = [path for folder in PACKAGES.values() for path in folder.rglob("*.py")]
    maxima = {
        (path, name)
        for path in paths
        if path.parent.name != "top"
        for name in re.findall(r"(?m)^MAX_\w+", path.read_text())
    }
    assert len(maxima) > 30
    assert maxima - CITED == set()
