"""Files on a node: listing, sending and writing them. `transfer/` is the controller's side, and explains the words.

Read `transfers.py` first: it is a node's part in one copy. `trees.py` lists files, `batches.py` turns them into a
stream, and `writer.py` writes each into a **draft**, which is renamed when it is whole. `incoming.py` lets the next
node read that draft while it grows. No file of the user's is deleted: what is replaced is moved **aside**.

`workdir.py` makes a workdir match a snapshot. It writes from the node's `cache.py`, where many small files lie in
`packs.py`. A **ledger** there lists what orch put in each workdir, and `summary.py` shows quickly that none of it has
changed. It asks `live_runs.py` whom it would disturb. `outlines.py` spares both ends the reading of a long listing.
"""
