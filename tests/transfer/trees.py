import os

from orchestrator.events import QUIET
from orchestrator.inventory.model import Job
from orchestrator.node.files.aside import ASIDE
from orchestrator.transfer import contents, snapshot, workdirs
from tests.support.base import write


def job(folder, *paths):
    return Job(sync=paths or (".",), base_dir=str(folder))


def sent(folder, *paths, nodes=(), reporter=QUIET):
    """Lists the files and links that `sync` would send."""
    found = {item.entry.path: item for item in snapshot.read(snapshot.take(job(folder, *paths), nodes, reporter)).items}
    return {path for path in found if found[path].entry.kind != "folder"}


def sync(fleet, job, reporter=QUIET):
    with contents.in_use():
        taken = snapshot.take(job, fleet.nodes, reporter)
    return send(fleet, taken, reporter=reporter)


def send(fleet, taken, run="run1", attempt=1, reporter=QUIET):
    """Delivers a snapshot as a launch does."""
    matching = workdirs.Matching(
        fleet, taken, snapshot.outline(taken), run, share=False, reporter=reporter, addresses=dict, attempt=attempt
    )
    written = matching.carry_out()
    workdirs.leave(fleet)
    return written


def plant(root, files):
    """A text that starts with `-> ` makes a link."""
    for name, text in files.items():
        if text.startswith("-> "):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).symlink_to(text[3:])
        else:
            write(root / name, text)
    return root


def put_aside(root):
    """Gives the files that orch has kept aside in this folder, the latest version of each."""
    kept = {}
    for folder in sorted(root.glob(f"{ASIDE}/*/")):
        kept |= harvest(folder)
    return kept


def harvest(root):
    """Gives the files and links below the root, but for those that were put aside."""
    paths = [path for path in root.rglob("*") if path.is_symlink() or path.is_file()]
    paths = [path for path in paths if ASIDE not in str(path.relative_to(root))]
    return {str(p.relative_to(root)): f"-> {os.readlink(p)}" if p.is_symlink() else p.read_text() for p in paths}
