"""Where profiles are: in a file, or bundled under a name."""

from pathlib import Path

from loadchaos.profile.mistakes import suggest

_PACKAGE = Path(__file__).parent
_IN_WHEEL = _PACKAGE / "bundled"
_IN_CHECKOUT = _PACKAGE.parent.parent / "profiles"


def bundled_profiles() -> dict[str, Path]:
    folder = _IN_WHEEL if _IN_WHEEL.is_dir() else _IN_CHECKOUT
    return {path.stem: path for path in sorted(folder.glob("*.yaml"), key=lambda path: path.stem)}


def find_profile(name: str, folder: Path) -> Path:
    """A file wins over a bundled profile of the same name. Raises ValueError with the likely fix."""
    bundled = bundled_profiles()
    try:
        path = folder / Path(name).expanduser()
        # Not is_file(): a pipe, such as <(...), is a fine profile.
        if path.exists() and not path.is_dir():
            return path
        if name.lower() in bundled:
            return bundled[name.lower()]
        if name and path.is_dir():
            raise ValueError("this is a folder; name a profile in it, such as a run's profile.yaml")
        nearby = [file.name for file in sorted(path.parent.glob("*.y*ml"))[:20]]
    except (OSError, RuntimeError):
        raise ValueError("this cannot be a file's name, or its folder cannot be read") from None
    raise ValueError(f"no such file or bundled profile; {suggest(path.name, [*bundled, *nearby])}")
