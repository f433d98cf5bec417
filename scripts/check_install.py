"""Installs the last commit as a wheel and from a git URL, and runs the README's first example with each.

Usage: python scripts/check_install.py TORCH_REQUIREMENT. It works outside the checkout, in a new virtual
environment, and `PATH` holds only that environment and git: no compiler can be found.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]

_PROOF = """
import fuselet, sys
assert fuselet.__file__.startswith(sys.prefix), f"it imported {fuselet.__file__}"
assert fuselet.stats().compiled and not fuselet.stats().fallbacks, fuselet.stats()
"""


def check(folder: Path, torch: str) -> None:
    programs = folder / "venv" / "bin"
    venv.create(programs.parent, with_pip=True)
    (programs / "git").symlink_to(shutil.which("git") or sys.exit("check_install: git is not on PATH"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(*command: object, **settings: str) -> None:
        settings = {**environment, "PATH": str(programs), **settings}
        subprocess.run(list(map(str, command)), cwd=folder, env=settings, check=True)

    run("git", "clone", "--quiet", REPOSITORY, "source")
    example = re.search(r"```python\n(.*?)```", (folder / "source" / "README.md").read_text(), re.DOTALL)
    if example is None:
        sys.exit("check_install: README.md has no Python example")
    (folder / "example.py").write_text(example[1] + _PROOF)
    run("pip", "wheel", "--quiet", "--no-deps", "./source")
    (wheel,) = folder.glob("fuselet-*-py3-none-any.whl")
    shutil.rmtree(folder / "source")

    run("pip", "install", "--quiet", torch)
    for name, origin in (("wheel", wheel), ("git", f"git+{REPOSITORY.as_uri()}")):
        run("pip", "install", "--quiet", origin)
        for command in (["python", "example.py"], ["fuselet", "info"]):
            run(*command, FUSELET_CACHE_DIR=str(folder / f"{name}-cache"))
        run("pip", "uninstall", "--quiet", "--yes", "fuselet")
        print(f"check_install: the {name} install works", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        check(Path(temporary), *sys.argv[1:])
