"""The cells that set variables for one cell of a user's, and undo that. They leave no name."""

import json
import shlex

from .wire import unsupported

_PYTHON = (
    """import json, os
new = json.loads(%s)
os._qsbx_old = {name: os.environ.get(name) for name in new}
os.environ.update(new)""",
    """import os
for name, old in vars(os).pop("_qsbx_old", {}).items():
    os.environ.pop(name, None) if old is None else os.environ.update({name: old})""",
)
_JAVASCRIPT = (
    """process._qsbxOld = Object.entries(JSON.parse(%s)).map(([name, value]) => {
  const old = process.env[name];
  process.env[name] = value;
  return [name, old];
})""",
    """for (const [name, old] of process._qsbxOld?.splice(0) ?? [])
  if (old === undefined) delete process.env[name];
  else process.env[name] = old;""",
)


def env_cells(language: str, env: dict[str, str]) -> tuple[str, str]:
    literal = json.dumps(json.dumps(env))
    if language == "python":
        return f"exec({_PYTHON[0] % literal!r}, {{}})", f"exec({_PYTHON[1]!r}, {{}})"
    if language in ("javascript", "typescript"):
        return _JAVASCRIPT[0] % literal, _JAVASCRIPT[1]
    if language == "bash":
        names, pairs = shlex.join(env), shlex.join(map("=".join, env.items()))
        return (
            f"_qsbx_old=$(declare -p -- {names} 2>/dev/null || :); export -- {pairs}",
            f'unset -v -- {names}; eval "$_qsbx_old"; unset _qsbx_old',
        )
    raise unsupported(f"envs for a cell in {language}")
