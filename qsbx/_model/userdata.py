"""User data for cloud-init. It may hold secrets, so no error quotes it."""

from .._text import decode, without_bom
from .errors import InvalidOption
from .units import MiB, format_size

MAX_USER_DATA = 1 * MiB  # It travels to the guest in one message.

# cloud-init ignores whatever starts otherwise.
_STARTS = (
    *("#cloud-config", "#!", "#include", "#cloud-boothook", "#part-handler", "## template:"),
    *("content-type:", "mime-version:"),
)


def parse_user_data(value: object, option: str) -> str:
    """Return the text with Unix line ends, and with nothing before its first word."""
    if isinstance(value, bytes):
        try:
            value = decode(value)
        except UnicodeError:
            raise InvalidOption(f"{option} is not UTF-8 text") from None
    if not isinstance(value, str):
        raise InvalidOption(f"{option} must be text or a path, not {type(value).__name__}")
    text = without_bom(value).replace("\r\n", "\n").lstrip()
    if "\0" in text or text.encode(errors="replace").decode() != text:
        raise InvalidOption(f"{option} has a NUL or is not valid Unicode")
    if len(text.encode()) > MAX_USER_DATA:
        raise InvalidOption(f"{option} is larger than {format_size(MAX_USER_DATA)}")
    if not text.lower().startswith(_STARTS):
        raise InvalidOption(
            f"{option} does not start with #cloud-config or #!",
            hint="make that its first line; in Python, name a file with a pathlib.Path",
        )
    return text
