"""The backup store: a hidden folder beside the checkpoints on one disk. All in it is orch's own, and may be deleted.

tenant.json, attempt.json   see `Tenant` and `AttemptStart`
alive, succeeded, failed    empty files, whose times say how long the last job ran
tenant-alive                the same for the tenant's copier
follow-up.json              see `FollowUp`
pointers.json               the pointers that orch has written
claim-EPOCH/NODE            the first node to claim the disk
ID/                         a save: manifest-REVISION.json, note.json (see `LocalState`), and the copies in RANK/NAME
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from ...protocol import Refusal
from ...protocol.checkpoints import FollowUp, LocalState, Manifest, OurPointers
from ...protocol.copying import AttemptStart, Pointer, Tenant
from ...protocol.series import Series
from ...supervise import store
from ..manifests import names
from . import legacy_store

OUTCOMES = ("failed", "succeeded")
_CLAIM = "claim-"
_HEARTBEAT_SLACK_NS = 5 * 10**9  # a job whose node has died may have written so long after the last sign of life


def touch(place: str) -> int:
    """Set a file's time to now, and return that by the disk's own clock."""
    os.close(os.open(place, os.O_WRONLY | os.O_CREAT, 0o600))
    os.utime(place)
    return os.stat(place).st_mtime_ns


@lru_cache(maxsize=32)
def _read_manifest(place: str, revision: int) -> Manifest:
    manifest = store.read(place, Manifest)
    if not manifest:
        raise FileNotFoundError(place)
    return manifest


class BackupStore:
    """Reads and writes the records in one disk's backup store."""

    def __init__(self, series: Series) -> None:
        self._series = series
        self.folder = os.path.join(series.folder, names.BACKUP_STORE)

    def path(self, *parts: str) -> str:
        return os.path.join(self.folder, *parts)

    # Who uses the disk.

    def tenant(self) -> Tenant:
        return store.read(self.path("tenant.json"), Tenant) or Tenant()

    def set_tenant(self, tenant: Tenant) -> None:
        store.write(self.path("tenant.json"), tenant, durable=True)

    def require_epoch(self, epoch: int) -> None:
        """Raise Refusal if a later attempt has taken the disk over."""
        tenant = self.tenant()
        if tenant.epoch > epoch:
            raise Refusal(f"a later attempt, of run {tenant.run}, uses {self._series.seen_as}")

    def claim(self, epoch: int, node: str) -> str:
        """Return the first node to have claimed the disk in this epoch. A rename never replaces a folder with files."""
        claim = self.path(f"{_CLAIM}{epoch}")
        draft = self.path(f"{_CLAIM}{epoch}-{os.urandom(4).hex()}")
        os.makedirs(os.path.join(draft, node))
        try:
            os.rename(draft, claim)
        except OSError:
            shutil.rmtree(draft, ignore_errors=True)
        for name in store.names(self.folder):
            other = name[len(_CLAIM) :].partition("-")[0]
            if name.startswith(_CLAIM) and other.isdigit() and int(other) < epoch:
                shutil.rmtree(self.path(name), ignore_errors=True)
        return os.listdir(claim)[0]

    def start(self) -> AttemptStart | None:
        return store.read(self.path("attempt.json"), AttemptStart) or legacy_store.start(self._series.folder)

    def set_start(self, start: AttemptStart) -> None:
        for name in (
            *OUTCOMES,
            "attempt.json",
            "start.json",
            "follow-up.json",
        ):  # first, so that on a full disk no old one stays
            with suppress(FileNotFoundError):
                os.unlink(self.path(name))
        store.write(self.path("attempt.json"), start, durable=True)

    def follow_up(self) -> FollowUp | None:
        return store.read(self.path("follow-up.json"), FollowUp)

    def set_follow_up(self, follow_up: FollowUp) -> None:
        """Record a follow-up. Its time stays that of the first since the last attempt."""
        earlier = self.follow_up()
        began_ns = earlier.began_ns if earlier else touch(self.path("follow-up.json"))
        store.write(self.path("follow-up.json"), replace(follow_up, began_ns=began_ns), durable=True)

    def time_of(self, name: str) -> int | None:
        """Return when this file of the store was last touched, or None if it is not there."""
        try:
            return os.stat(self.path(name)).st_mtime_ns
        except (FileNotFoundError, NotADirectoryError):
            return None

    def job_end(self, start: AttemptStart | None) -> tuple[str, int | None]:
        """Return the outcome of the disk's last job, and the time after which it wrote nothing."""
        ends = {outcome: self.time_of(outcome) for outcome in OUTCOMES}
        times = {outcome: when for outcome, when in ends.items() if when is not None}
        if times:  # nodes that share the disk may have left both, and then it has failed
            return "failed" if "failed" in times else "succeeded", max(times.values())
        last_heartbeat = self.time_of("alive")
        if start and start.run and last_heartbeat and last_heartbeat > start.began_ns:
            return "", last_heartbeat + _HEARTBEAT_SLACK_NS
        return "", None

    def our_pointers(self) -> dict[str, Pointer]:
        record = store.read(self.path("pointers.json"), OurPointers)
        return record.pointers if record else {}

    def note_pointer(self, path: str, pointer: Pointer) -> None:
        store.write(self.path("pointers.json"), OurPointers({**self.our_pointers(), path: pointer}))

    # Saves.

    def notes(self) -> dict[str, LocalState]:
        """Return this disk's state of every save, by the save's id."""
        ids = [name for name in store.names(self.folder) if not name.startswith(_CLAIM) and not name.endswith(".json")]
        return {save_id: note for save_id in sorted(ids) if (note := self.note(save_id))}

    def note(self, save_id: str) -> LocalState | None:
        note = store.read(self.path(save_id, "note.json"), LocalState)
        if note:
            return note
        old = legacy_store.save(self._series.folder, save_id)
        return old[1] if old else None

    def set_note(self, save_id: str, note: LocalState) -> None:
        store.write(self.path(save_id, "note.json"), note, durable=True)

    def manifest(self, save_id: str) -> Manifest:
        """Return the latest revision of a save's manifest. Raises Refusal if there is none."""
        note = self.note(save_id)
        with suppress(FileNotFoundError):
            if note:
                return _read_manifest(self.path(save_id, f"manifest-{note.revision}.json"), note.revision)
        old = legacy_store.save(self._series.folder, save_id)
        if not old:
            raise Refusal(f"its backup store in {self._series.seen_as} lacks a save")
        return old[0]

    def add(self, manifest: Manifest) -> LocalState:
        """Store a manifest, unless a later revision is here, and return its note."""
        note = self.note(manifest.id) or LocalState(manifest.name, revision=-1)
        place = self.path(manifest.id, f"manifest-{manifest.revision}.json")
        if note.revision > manifest.revision or (note.revision == manifest.revision and os.path.exists(place)):
            return note
        os.makedirs(self.path(manifest.id), exist_ok=True)
        store.write(place, manifest, durable=True)
        _read_manifest.cache_clear()
        self.set_note(manifest.id, replace(note, revision=manifest.revision))
        if note.revision != manifest.revision:
            with suppress(FileNotFoundError):
                os.unlink(self.path(manifest.id, f"manifest-{note.revision}.json"))
        return replace(note, revision=manifest.revision)

    def copied_ranks(self, save_id: str) -> list[int]:
        """Return the ranks whose files of this save have copies here."""
        return [int(name) for name in store.names(self.path(save_id)) if name.isdigit()]

    def drop_copies(self, save_id: str) -> None:
        for rank in self.copied_ranks(save_id):
            shutil.rmtree(self.path(save_id, str(rank)), ignore_errors=True)

    def forget_unrecorded(self) -> None:
        """Remove the links of any save whose recording broke off."""
        for name in store.names(self.folder):
            if name.startswith("save-") and not self.note(name):
                self.forget(name)

    def forget(self, save_id: str) -> None:
        """Remove a save's records and copies."""
        shutil.rmtree(self.path(save_id), ignore_errors=True)
