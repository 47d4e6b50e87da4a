"""Writes the repro scripts of one result, and the files that they need beside them."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from hangbisect.model.results import Finding
from hangbisect.store import attachments, folder


class Repros:
    def __init__(self, run: Path, path: Path) -> None:
        """`path` is the result's folder, which under `versions` lies within the run's."""
        self._run, self._path = run, path
        self._written: dict[Path, str] = {}  # each file's text, or the digest of one that is attached

    def path(self, index: int) -> Path:
        return self._path / (f"repro-{index + 1}.py" if index else "repro.py")

    def with_paths(self, finding: Finding, index: int) -> Finding:
        """Return the finding with the path of each script that it has."""
        path = self.path(index)
        short = str(path.with_name(f"short_{path.name}")) if finding.short_script else None
        return replace(finding, repro=str(path), short_repro=short) if finding.script else finding

    def write(self, findings: Sequence[Finding]) -> None:
        """Write each finding's repro and the files that it reads, unless they are already there."""
        for finding in findings:
            if finding.repro:
                self._write_one(finding)

    def _write_one(self, finding: Finding) -> None:
        for name, digest in finding.smallest.files.items():
            if self._written.get(self._path / name) != digest:
                folder.write(self._path / name, attachments.read(self._run, digest))
                self._written[self._path / name] = digest
        for path, script in ((finding.repro, finding.script), (finding.short_repro, finding.short_script)):
            if path and self._written.get(Path(path)) != script:
                folder.write(Path(path), script)
                self._written[Path(path)] = script

    def remove_all_but(self, findings: Sequence[Finding]) -> None:
        """Delete the repros and files that were written for findings other than these."""
        kept = {Path(path) for finding in findings for path in (finding.repro, finding.short_repro) if path}
        kept |= {self._path / name for finding in findings for name in finding.smallest.files}
        for stale in {*self._written, self.path(len(findings))} - kept:
            stale.unlink(missing_ok=True)
            self._written.pop(stale, None)

    @contextlib.contextmanager
    def in_advance(self, index: int, script: str) -> Iterator[None]:
        """Keep the script on disk while its case first runs, so that it exists if the machine goes down."""
        path = self.path(index)
        is_free = not path.exists()
        if is_free:
            folder.write(path, script)
        yield
        if is_free and path not in self._written:
            path.unlink(missing_ok=True)
