"""What a round holds, drawn from a seed. Each kind of fault is the method of that name in play.py."""

import random
from dataclasses import dataclass

# orch's own trouble, which a job must survive however long it lasts.
CONTROLLER_ENDS = ("kill_controller", "close_terminal")
CONTROLLER_AWAY = ("freeze_controller", "cut_off_controller")
SSH_LOST = ("refuse_ssh", "cut_control_network")
RECORDS_LOST = ("fill_controller_disk", "delete_records")
DISKS = (*RECORDS_LOST, "fill_node_disk")
HARMLESS = (*CONTROLLER_ENDS, *CONTROLLER_AWAY, *SSH_LOST, *DISKS, "drop_ssh")
# The gang does not hear the node, which is fatal only past peer_timeout.
NODE_AWAY = ("cut_off_node", "freeze_node", "pause_node")
SILENCES = (*NODE_AWAY, "partition", "freeze_supervisor")
FREEZES = ("freeze_node", "pause_node", "freeze_supervisor")
CRASHES = ("fail_command", "kill_worker")
LOSSES = ("kill_supervisor", "cut_power")
DOWNS = ("down", "down_elsewhere")
RESTARTS = ("restart", "restart_elsewhere")
ASKED = (*DOWNS, *RESTARTS, "ctrl_c")
EVERY_KIND = (*HARMLESS, *SILENCES, *CRASHES, *LOSSES, *ASKED, "status_elsewhere")
NEEDS_A_CONTROLLER = (*CONTROLLER_ENDS, *CONTROLLER_AWAY, "ctrl_c")
LASTING = (*CONTROLLER_AWAY, *SSH_LOST, *SILENCES, "fill_controller_disk", "fill_node_disk", "cut_power")

SHORT_TIMEOUT = 6
LONG_TIMEOUT = 60
STOP_GRACE = 1


@dataclass(frozen=True)
class Fault:
    kind: str
    node: str  # ignored by a fault of the controller's
    at: float  # seconds after the round's moment
    lasts: float | None  # None: until the run has reacted and every command that was typed has ended

    def __str__(self):
        lasts = {None: " until the run reacts", 0: ""}.get(self.lasts, f" for {self.lasts} s")
        return f"  at {self.at:4.1f} s: {self.kind} ({self.node}){lasts}"


@dataclass(frozen=True)
class Schedule:
    size: int
    spares: int
    restarts: int
    peer_timeout: int
    printing: tuple[int, ...]  # the ranks that print for good; the others fall silent after ten lines
    ignores_term: bool
    moment: str  # the faults' clock starts at the first node's "login", as it is "arming", or with all "running"
    is_watched: bool  # or else the controller is killed once the job runs, before any fault
    faults: tuple[Fault, ...]

    @property
    def hosts(self):
        return self.size + self.spares

    @property
    def calls_for_a_reaction(self):
        return any(
            fault.kind in (*CRASHES, *LOSSES)
            or (fault.kind in SILENCES and (fault.lasts is None or fault.lasts > self.peer_timeout))
            for fault in self.faults
        )

    def __str__(self):
        settings = ", ".join(f"{key}={value}" for key, value in vars(self).items() if key != "faults")
        return "\n".join([f"Schedule: {settings}", *map(str, self.faults)])


# Left to chance alone, few rounds would put a given promise to the test. A theme gives the kinds of the first fault.
THEMES = {
    "survive": HARMLESS,  # and nothing follows that may stop the job
    "replace": NODE_AWAY,  # a spare comes in for a node that may still run
    "restart": (*CRASHES, *LOSSES),  # and only orch's own trouble follows, so another attempt must come
    "lose": (*NODE_AWAY, "freeze_supervisor", "freeze_supervisor", "cut_power"),  # for good, with no restart
    "down": (*RESTARTS, *RESTARTS, *CRASHES),  # and `down` comes last, as a new attempt begins or has begun
    "any": EVERY_KIND,
}


def draw(seed, number):
    chance = random.Random(f"{seed}/{number}")
    theme = chance.choice([*THEMES, "any"])
    size = chance.choice((2, 3))
    spares = int(theme in ("replace", "restart") or chance.random() < 0.4)
    rank = chance.randrange(size)  # where the first fault falls
    restarts = chance.choice({"replace": (1, 2), "restart": (1, 2), "lose": (0,)}.get(theme, (0, 0, 1, 2)))
    peer_timeout = chance.choice((SHORT_TIMEOUT, LONG_TIMEOUT)) if theme == "survive" else SHORT_TIMEOUT
    printing = () if theme == "lose" else chance.choice(((), (rank,), tuple(range(size))))
    moment = chance.choice(("login", "arming", "running")) if theme in ("survive", "any") else "running"
    is_watched = number % 2 == 0
    if not is_watched:
        moment = "running"
    if theme == "lose":
        at = chance.uniform(2.5, 4)
    elif moment == "running":
        at = chance.uniform(0, 3)
    else:
        at = chance.uniform(0, 0.2)
    names = [f"gpu{n:02}" for n in range(1, size + spares + 1)]
    faults = []
    node = names[rank]
    for kind in _kinds(chance, theme, is_watched):
        if kind in FREEZES:  # one to a node, since to lift one would lift the other
            free = [name for name in names if not any(f.kind in FREEZES and f.node == name for f in faults)]
            kind, node = (kind, node if node in free else free[0]) if free else ("partition", node)
        brief = round(chance.uniform(0.3, 1.5), 1)
        long = round(chance.uniform(7, 12), 1)
        if kind not in LASTING:
            lasts = 0
        elif theme in ("replace", "restart", "lose") and not faults:
            lasts = None
        elif theme == "survive" and kind in SILENCES:
            lasts = long if peer_timeout == LONG_TIMEOUT else brief
        else:
            lasts = chance.choice((brief, long, long if kind in CONTROLLER_AWAY else None))
        faults.append(Fault(kind, node, round(at, 2), lasts))
        at += chance.choice((chance.uniform(0, 0.5), chance.uniform(0, 3), chance.uniform(5, 14)))
        node = chance.choice((node, chance.choice(names)))
    return Schedule(
        size=size,
        spares=spares,
        restarts=restarts,
        peer_timeout=peer_timeout,
        printing=printing,
        ignores_term=chance.random() < 0.3,
        moment=moment,
        is_watched=is_watched,
        faults=tuple(faults),
    )


def _kinds(chance, theme, is_watched):
    def possible(kinds):
        return [kind for kind in kinds if is_watched or kind not in NEEDS_A_CONTROLLER]

    first = [chance.choice(possible(THEMES[theme]))]
    last = [chance.choice(DOWNS)] if theme == "down" else []
    following = {"survive": (*HARMLESS, *SILENCES), "restart": HARMLESS}.get(theme, EVERY_KIND)
    others = [kind for kind in possible(following) if kind not in first + last]
    return first + chance.sample(others, chance.choice((1, 2)) - len(last)) + last
