"""The shape lists that come with the package."""

from pathlib import Path

_FOLDER = Path(__file__).parent.parent / "shapes"


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.toml"))}
