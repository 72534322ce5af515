"""A host list saved from a spreadsheet: one host a row, with commas, semicolons or tabs between the cells.

`find_table` tells such a file from the other formats, and `read` makes nodes of it. A heading row says what the columns
hold. Without one, the columns are told by their contents, and a table that could mean two things is refused.
"""

import csv
import io
import ipaddress
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator import hosts
from orchestrator.errors import InputError
from orchestrator.inventory import keys, kinds
from orchestrator.inventory.draft import Draft, read_address, too_many_nodes
from orchestrator.inventory.hostfile import Entry, draft_of
from orchestrator.inventory.mistakes import Mistakes, quoted
from orchestrator.inventory.yamlfile import Item

# Headings in lower case, without spaces and punctuation. Where a table has two for one purpose, the earlier here wins.
_NAME_HEADINGS = "name nodename node nodes servername server servers machinename machine machines instancename".split()
_HOST_HEADINGS = "sshhost hostname hostnames host hosts fqdn dnsname 主机名 主机".split()
_ADDRESS_HEADINGS = (
    "ansiblehost sship ip ips ipaddress ipaddresses ipaddr address addr ipv4 ipv4address hostip nodeip serverip ip地址 "
    "ipadresse mgmtip managementip publicip publicipaddress publicipv4address externalip "
    "privateip privateipaddress privateipv4address internalip ipv6 ipv6address"
).split()
_KEY_HEADINGS = {
    "user": "sshuser sshusername ansibleuser user username login".split(),
    "port": "sshport ansibleport port".split(),
    "key": "sshkey identityfile keyfile key".split(),
    "jump": "jump jumphost proxyjump bastion".split(),
    "nproc_per_node": "nprocpernode slots".split(),
    "groups": "groups group".split(),
    "spare": ["spare"],
}
_ALSO_HOST_NAMES = ("node", "server", "machine")
_DELIMITERS = ",;\t"
_MOST_TITLE_ROWS = 20
_OTHER_FORMAT = re.compile(r"^(?:(?:nodes|defaults|job|all|type):|---$|- |[ \t]*[\[{]| +\w+:( |$))", re.MULTILINE)
_ADD_HEADINGS = "Add a first row that names the columns, such as `name,ip,user`."


@dataclass(frozen=True)
class Row:
    cells: list[str]
    where: Item

    def cell(self, column: int | None) -> str:
        return self.cells[column] if column is not None and column < len(self.cells) else ""

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


@dataclass(frozen=True)
class Table:
    heading: Row | None
    rows: list[Row]


def find_table(text: str, path: str) -> Table | None:
    """Returns the table in a file's text, or None if the file is in another format."""
    named_as_table = path.lower().endswith((".csv", ".tsv"))
    if not named_as_table and _OTHER_FORMAT.search(text):
        return None
    readings = [_rows(text, path, delimiter) for delimiter in _DELIMITERS]
    rows = max(readings, key=lambda rows: sum(len(row.cells) > 1 for row in rows))
    top = rows[:_MOST_TITLE_ROWS]
    headings = [
        row for row, below in zip(top, [*rows[1:], None], strict=False) if _is_heading(row, below, named_as_table)
    ]
    if headings:
        heading = max(headings, key=_known_headings)  # a title such as "Hosts, March" has fewer
        return Table(heading=heading, rows=rows[rows.index(heading) + 1 :])
    if _is_plain_list(text, rows, named_as_table):
        return None
    if not all(row.cells[0] == "" for row in rows):
        comment_lines = {number for number, line in enumerate(text.split("\n"), 1) if line.startswith(";")}
        rows = [row for row in rows if row.where.line not in comment_lines]
    return Table(heading=None, rows=rows) if rows else None


def _rows(text: str, path: str, delimiter: str) -> list[Row]:
    """Splits the text into cells, and leaves out empty rows and comments. A lone `#` heads a column of numbers."""
    rows = []
    uncommented = re.sub(r"^[ \t]*#(?![,;\t]).*", "", text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(uncommented), delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            row = Row([cell.strip() for cell in cells], Item("", path, line))
            line = reader.line_num + 1
            if row.filled:
                rows.append(row)
    except csv.Error:  # a cell of over 128 KiB, so this is no table
        return []
    return rows


def _heading_word(cell: str) -> str:
    return re.sub(r"\(.*\)|[\W_]", "", cell).lower()


def _known_headings(row: Row) -> int:
    known = set(itertools.chain(_NAME_HEADINGS, _HOST_HEADINGS, _ADDRESS_HEADINGS, *_KEY_HEADINGS.values()))
    return sum(_heading_word(cell) in known for cell in row.cells)


def _family(name: str) -> str:
    """Returns what gpu01 and gpu02 have in common."""
    return re.sub(r"\d+", "0", name)


def _is_heading(row: Row, below: Row | None, named_as_table: bool) -> bool:
    if any("=" in cell or cell.isdecimal() or _is_address(cell) for cell in row.cells):
        return False
    words = [_heading_word(cell) for cell in row.filled if not cell.startswith("#")]
    if not set(words) & {*_NAME_HEADINGS, *_HOST_HEADINGS, *_ADDRESS_HEADINGS}:
        return False
    if below is None:
        return named_as_table or _known_headings(row) > 1
    first = row.filled[0]
    if re.fullmatch(r"[\w.-]*\d[\w.-]*", first) and _heading_word(first) not in _ADDRESS_HEADINGS:  # "gpu1,server"
        return False
    if len(words) > 1:
        return True
    if len(below.filled) > len(row.filled) or (first.endswith(":") and not named_as_table):  # a title
        return False
    return named_as_table or first not in _ALSO_HOST_NAMES


def _is_plain_list(text: str, rows: Sequence[Row], named_as_table: bool) -> bool:
    """True for a file without headings that is a hostfile, a Slurm node list or an Ansible inventory."""
    bare = re.sub(r"#.*|^\s*;(?!.*;).*", "", text, flags=re.MULTILINE)
    if not rows or re.search(r"\s\w[\w-]* ?=" if named_as_table else r"=|\[|: |:$", bare, re.MULTILINE):
        return True
    if '"' in bare or re.search(r"[^\s;] *;", bare):
        return False
    lines = [line.strip() for line in bare.split("\n") if line.strip() and not line.lstrip().startswith(";")]
    words = [re.split(r"[,\s]+", line.strip(",")) for line in lines]
    if not any("," in line or "\t" in line for line in lines) or all(len(line) == 1 for line in words):
        return True
    if not any("," in line for line in lines) and all(_is_address(line[0]) for line in words):  # as in /etc/hosts
        return not any(len(row.filled) > 2 for row in rows)
    names = [word for line in words for word in line]
    if len(lines) == 1:
        could_be_one_row = named_as_table or len(names) == 2
        return not (could_be_one_row and sum(map(_is_address, names)) == 1)
    is_one_family = len({re.sub(r"\d+$", "", name) for name in names}) == 1
    return is_one_family and not named_as_table


def _is_address(cell: str) -> bool:
    try:
        ipaddress.ip_interface(cell)
    except ValueError:
        return False
    return True


def read(table: Table) -> Draft:
    """Makes a node of each row."""
    if len(table.rows) > 2 * hosts.MAX_HOSTS:
        raise too_many_nodes(table.rows[-1].where)
    notes: list[str] = []
    rows = [row for row in table.rows if _heading_word(row.filled[0]) not in ("total", "totals", "sum")]
    if table.heading:
        rows = [row for row in rows if row.cells != table.heading.cells]
        columns = _columns_by_heading(table.heading, rows, notes)
    else:
        rows = _without_titles(rows, notes)
        columns = _columns_by_content(rows, notes)

    entries: list[Entry] = []
    total = 0
    with Mistakes() as mistakes:
        for row in rows:
            if not row.cell(columns.get("name")) and not row.cell(columns.get("host")):
                notes.append(f"{row.where.place}: this row names no host, and is left out")
                continue
            with mistakes.noted():
                entries.append(_entry(row, columns))
                total += len(entries[-1].names)
            if total > hosts.MAX_HOSTS:
                raise too_many_nodes(row.where)
    draft = draft_of(entries)
    draft.notes = notes
    return draft


def _columns_by_heading(heading: Row, rows: Sequence[Row], notes: list[str]) -> dict[str, int]:
    """Returns the column of the nodes' `name`, and of each node key that the table has."""
    words = [_heading_word(cell) for cell in heading.cells]

    def first_of(headings: Sequence[str]) -> int | None:
        columns = (words.index(word) for word in headings if word in words)
        return next((column for column in columns if any(row.cell(column) for row in rows)), None)

    found = {key: first_of(headings) for key, headings in _KEY_HEADINGS.items()}
    found["host"] = first_of(_ADDRESS_HEADINGS)
    if found["host"] is not None:
        found["name"] = first_of([*_HOST_HEADINGS, *_NAME_HEADINGS])
    else:
        found["name"] = first_of(_NAME_HEADINGS)
        found["host"] = first_of(_HOST_HEADINGS)
    columns = {key: column for key, column in found.items() if column is not None}

    for column, word in enumerate(words):
        title = quoted(heading.cells[column])
        if "password" in word:
            notes.append(f"{heading.where.place}: the column {title} is left out; use a key, or --ask-pass")
        elif column not in columns.values() and rows and _is_address(rows[0].cell(column)):
            used = quoted(heading.cell(columns.get("host", columns.get("name"))))
            notes.append(f"{heading.where.place}: orch connects by {used}; to connect by {title}, call it ssh_ip")
    return columns


def _without_titles(rows: list[Row], notes: list[str]) -> list[Row]:
    """Drops titles and unknown headings: the rows above the first address that have no name like that row's."""
    first = next((index for index, row in enumerate(rows) if any(map(_is_address, row.cells))), 0)
    families = {_family(cell) for row in rows[first : first + 1] for cell in row.filled}
    kept = []
    for row in rows[:first]:
        if _family(row.filled[0]) in families:
            kept.append(row)
        elif kinds.is_name(row.filled[0]):
            notes.append(f"{row.where.place}: this row has no address, and is taken for a title")
    return kept + rows[first:]


def _columns_by_content(rows: Sequence[Row], notes: list[str]) -> dict[str, int]:
    """Finds the column of names and the column of addresses in a table without headings."""
    if not rows:
        return {}
    names = []
    addresses = []
    others = []
    for column in range(max(len(row.cells) for row in rows)):
        cells = [row.cell(column) for row in rows if row.cell(column)]
        if not cells:
            continue
        could_name_hosts = len(cells) == len(set(cells)) == len(rows) and not any(map(str.isdecimal, cells))
        if 2 * sum(map(_is_address, cells)) >= len(cells):
            addresses.append(column)
        elif could_name_hosts and not any(" " in cell for cell in cells):
            names.append(column)
        else:
            others.append(column)
    if len(others) == 1 and not names and not addresses:  # so a mistake in it is reported as in any list
        return {"name": others[0]}
    if len(addresses) > 1 or (not addresses and len(names) != 1):
        raise InputError(f"{rows[0].where.place}: cannot tell which column names the hosts", _ADD_HEADINGS)
    if len(rows) == 1 and names and addresses:
        notes.append(f"{rows[0].where.place}: this is read as one node and its address; put two nodes on two lines")
    if unread := sorted(others + names[1:]):
        numbers = ", ".join(str(column + 1) for column in unread)
        notes.append(f"{rows[0].where.place}: column {numbers} is left out, as it has no heading. {_ADD_HEADINGS}")
    return {key: columns[0] for key, columns in (("name", names), ("host", addresses)) if columns}


def _entry(row: Row, columns: dict[str, int]) -> Entry:
    cells = {key: row.cell(column) for key, column in columns.items() if row.cell(column)}
    name = cells.pop("name", "")
    address = cells.pop("host", "")
    if _is_address(address):
        address = address.partition("/")[0]
    if name and address:  # the name is only a label then, such as "GPU 1"
        name = "-".join(name.split())
    for cell in (name, address):
        if len(hosts.split(cell)) > 1:
            raise row.where.mistake(f"{quoted(cell)} is not one host", "Correct the row, or start it with #.")

    names, settings = read_address(name or address, row.where)
    if name and address:
        addresses, login = read_address(address, row.where)
        settings = {**settings, **login, "host": tuple(addresses)}
    for key, cell in cells.items():
        if key == "groups":
            cell = ",".join("-".join(group.split()) for group in re.split("[,;]", cell))
        elif key in ("port", "nproc_per_node"):
            cell = re.sub(r"[.,]0{1,2}$", "", cell)  # a column with gaps is often saved as 22.0
        settings[key] = keys.NODE[key].kind.read(row.where._replace(value=cell), key)
    return Entry(names, settings, row.where)
