"""A sandbox described in a TOML file, whose keys are the options of `Host.create`."""

import difflib
import os
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import qsbx

from . import network
from .texts import read_text


def read(file: str) -> dict[str, Any]:
    """Return its options. A path in it starts at its own folder."""
    text, folder, options = read_text(file), Path(file).parent, {}
    try:
        for written, value in tomllib.loads(text).items():
            key = _known(written)
            if key in options:
                raise qsbx.InvalidOption(f"{key} is given twice")
            options[key] = _READERS[key](key, value, folder) if key in _READERS else value
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise qsbx.InvalidOption(f"{file} is not TOML: {error}") from None
    except qsbx.InvalidOption as error:
        raise qsbx.InvalidOption(f"{file}: {error.message}", hint=error.hint) from None
    if "allow_files" in options:
        options["allow"] = [*options.get("allow", ()), *options.pop("allow_files")]
    return options


def ssh_key(text: str, folder: Path) -> str | Path:
    """Take a public key as it is, and anything else as the name of a file of them."""
    is_key = text.lstrip().startswith(("ssh-", "ecdsa-", "sk-", "-----")) and " " in text.strip()
    return text if is_key else _path(text, folder)


def _known(written: str) -> str:
    keys = sorted({*qsbx.SandboxOptions.__annotations__, "allow_files"} - {"persistent"})
    if (key := written.lower().replace("-", "_")) not in keys:
        close = difflib.get_close_matches(key, keys, n=1)
        hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(keys)}"
        raise qsbx.InvalidOption(f"{written!r} is not an option here", hint=hint)
    return key


def _path(text: str, folder: Path) -> Path:
    if "\0" in text:
        raise qsbx.InvalidOption(f"{text!r} is not a path")
    return folder / os.path.expanduser(text)


def _texts(key: str, value: object, _: Path) -> list[str]:
    texts: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise qsbx.InvalidOption(f"{key} must be a string, or a list of them")
    return texts


def _paths(key: str, value: object, folder: Path) -> list[Path]:
    return [_path(text, folder) for text in _texts(key, value, folder)]


def _user_data(key: str, value: object, folder: Path) -> str | Path:
    """Take several lines as they are, and one as the name of a file."""
    if not isinstance(value, str):
        raise qsbx.InvalidOption(f"{key} must be a string")
    return value if "\n" in value else _path(value, folder)


def _table(key: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise qsbx.InvalidOption(f"{key} must be a table", hint=f"start it with the line [{key}]")
    return value


def _text_table(key: str, value: object, _: Path) -> dict[str, str]:
    texts = {}
    for name, item in _table(key, value).items():
        if isinstance(item, dict):
            hint = 'put a name with a dot in quotes: "example.com" = "..."'
            raise qsbx.InvalidOption(f"{key}.{name} is a table, not a string", hint=hint)
        if not isinstance(item, str | int):  # 3.10 would become "3.1".
            raise qsbx.InvalidOption(f"{key}.{name} is not a string", hint="put it in quotes")
        texts[name] = str(item).lower() if isinstance(item, bool) else str(item)
    return texts


def _volumes(key: str, value: object, folder: Path) -> dict[str, qsbx.Mount]:
    return {
        path: qsbx.Mount(
            text.removesuffix(":ro").removesuffix(":rw"), read_only=text.endswith(":ro")
        )
        for path, text in _text_table(key, value, folder).items()
    }


def _secrets(key: str, value: object, folder: Path) -> dict[str, qsbx.Secret]:
    """No error quotes the hosts, where someone may have put the value."""
    secrets = {}
    for name, hosts in _table(key, value).items():
        if not isinstance(hosts, list) or name not in os.environ:
            raise qsbx.InvalidOption(
                f"{key}.{name} must list hosts, and {name} be a variable that this shell exports",
                hint='write API_KEY = ["api.example.com"]; never give the value itself',
            )
        secrets[name] = qsbx.Secret(os.environ[name], hosts=_texts(name, hosts, folder))
    return secrets


_READERS: dict[str, Callable[[str, Any, Path], Any]] = {
    **dict.fromkeys(("env", "labels", "extra_hosts"), _text_table),
    **dict.fromkeys(("allow_files", "ca_certs"), _paths),
    "allow": _texts,
    "bridge": lambda *given: network.bridge(",".join(_texts(*given))),
    "user_data": _user_data,
    "volumes": _volumes,
    "secrets": _secrets,
    "ssh_keys": lambda *given: [ssh_key(text, given[2]) for text in _texts(*given)],
}
