"""What each key does to the board."""

from typing import Literal, TypeVar

import attrs

from .board import ORDERS, Action, Board, Prompt, Tab, Verb
from .keys import Key, Paste

Outcome = Action | Literal["quit", "suspend", "redraw"] | None

_Choice = TypeVar("_Choice")

_MAX_TYPED = 64
_FAR = 1 << 30
_ALWAYS: dict[Key, Outcome] = {"ctrl-c": "quit", "ctrl-z": "suspend", "ctrl-l": "redraw"}
_IMMEDIATE: dict[str, Verb] = {"s": "sleep", "w": "wake", "p": "pause", "x": "shell"}
_PROMPTED: dict[str, Verb] = {"c": "checkpoint", "f": "fork", "d": "destroy"}
_STEPS = {"up": -1, "k": -1, "down": 1, "j": 1, "home": -_FAR, "g": -_FAR, "end": _FAR, "G": _FAR}
_PAGES = {"page-up": -1, "page-down": 1, " ": 1}
_TAB_STEPS = {"left": -1, "shift-tab": -1, "h": -1, "right": 1, "tab": 1, "l": 1}
_TABS = {str(number): tab for number, tab in enumerate(Tab, 1)}


def press(board: Board, key: Key) -> Outcome:
    """Apply a key, and return what the caller must do about it."""
    if key in _ALWAYS:
        return _ALWAYS[key]
    board.notice = None
    if board.prompt is not None:
        return _answer(board, board.prompt, key)
    if isinstance(key, Paste):
        return None
    if board.show_help:
        board.show_help = False
    elif key == "q":
        return "quit"
    elif key in _IMMEDIATE and board.selected:
        return Action(_IMMEDIATE[key], board.selected)
    elif key in _PROMPTED and board.selected:
        board.prompt = Prompt(Action(_PROMPTED[key], board.selected))
    else:
        _navigate(board, key)
    return None


def _navigate(board: Board, key: str) -> None:
    if key in _STEPS or key in _PAGES:
        _move(board, _STEPS.get(key) or _PAGES[key] * board.page)
    elif key in _TAB_STEPS:
        board.open(_cycled(list(Tab), board.tab, _TAB_STEPS[key]))
    elif key in _TABS:
        board.open(_TABS[key])
    elif key == "enter" or (key == "escape" and board.zoomed):
        board.zoomed, board.scroll = bool(board.selected) and not board.zoomed, None
    elif key == "escape":
        _filter(board, "")
    elif key == "/":
        board.zoomed, board.scroll, board.prompt = False, None, Prompt(None, board.filter)
    elif key == "o":
        board.order = _cycled(list(ORDERS), board.order, 1)
        board.arrange()
    elif key == "?":
        board.show_help = True


def _move(board: Board, step: int) -> None:
    if not board.zoomed:
        board.select(board.index + step)
        return
    rest, last = board.scroll_range
    line = min(max((rest if board.scroll is None else board.scroll) + step, 0), last)
    board.scroll = None if line == rest else line


def _answer(board: Board, prompt: Prompt, key: Key) -> Outcome:
    action = prompt.action
    if action is not None and action.verb == "destroy":
        board.prompt = None
        return action if key in ("y", "Y") else None
    if key == "enter":
        board.prompt = None
        return action and attrs.evolve(action, name=prompt.text.strip())
    if key == "escape":
        board.prompt, prompt.text = None, ""
    elif key in ("backspace", "ctrl-u"):
        prompt.text = prompt.text[:-1] if key == "backspace" else ""
    elif isinstance(key, Paste) or len(key) == 1:
        typed = "".join(filter(str.isprintable, key.text)) if isinstance(key, Paste) else key
        prompt.text = (prompt.text + typed)[:_MAX_TYPED]
    elif action is None and key in _STEPS:
        _move(board, _STEPS[key])
    if action is None:
        _filter(board, prompt.text)
    return None


def _filter(board: Board, text: str) -> None:
    board.filter = text
    board.arrange()


def _cycled(choices: list[_Choice], current: _Choice, step: int) -> _Choice:
    return choices[(choices.index(current) + step) % len(choices)]
