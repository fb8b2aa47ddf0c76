"""The ways in which HAProxy can share lanes between people and batch work, and the configuration of each."""

from typing import NamedTuple

from bench import proxies


class Setting(NamedTuple):
    """People always go ahead of batch work in a queue that holds both. Caps are requests at once on a lane."""

    cap: int
    """On the lanes that take batch work."""
    people_cap: int = 0
    """Places that only people may take. With none, everyone shares `cap`."""
    set_aside: int = 0
    """Lanes that take no batch work. With none, people's places are on every lane."""
    spill: bool = False
    """Whether a person who finds those places taken joins the queue of the other lanes, at its head."""
    sticky: bool = False

    @property
    def name(self):
        if self.set_aside:
            lanes = f"{self.set_aside} lane{'s' if self.set_aside > 1 else ''}"
            others = "spilling to lanes of" if self.spill else "batch"
            text = f"{lanes} for people ≤ {self.people_cap}, {others} ≤ {self.cap}"
        elif self.people_cap:
            text = f"every lane: people ≤ {self.people_cap}, batch ≤ {self.cap}"
        else:
            text = f"people first, each lane ≤ {self.cap}"
        return f"HAProxy, {text}{', sticky' if self.sticky else ''}"


# For three lanes of four slots.
_SETTINGS = [
    *(Setting(cap) for cap in (1, 2, 3, 4)),
    *(Setting(cap, people_cap=4 - cap) for cap in (1, 2)),
    *(Setting(4, people_cap, set_aside=1) for people_cap in (3, 4)),
    *(Setting(cap, 3, set_aside=1, spill=True) for cap in (1, 2, 4)),
    *(Setting(4, people_cap, set_aside=2) for people_cap in (2, 4)),
]


def settings(sessions_return):
    """Those to try. Stickiness changes nothing unless a session returns, and has more than one lane to return to."""
    if not sessions_return:
        return _SETTINGS
    with_choice = [setting for setting in _SETTINGS if setting.set_aside != 1]
    return _SETTINGS + [setting._replace(sticky=True) for setting in with_choice]


def launch(directory, port, setting, engines):
    """A launcher for `proxies.running`. Requests carry the headers x-route (chat or batch) and x-session."""
    rules = [
        "stats uri /stats",  # shows its queues
        "acl person req.hdr(x-route) -m str chat",
        "http-request set-priority-class int(-1) if person",
    ]
    backends = _backend("shared", engines[setting.set_aside :], setting.cap, setting.sticky)
    if setting.people_cap:
        peoples_engines = engines[: setting.set_aside] if setting.set_aside else engines
        backends += _backend("people", peoples_engines, setting.people_cap, setting.sticky)
        has_room = " { be_conn_free(people) gt 0 }" if setting.spill else ""
        rules.append(f"use_backend people if person{has_room}")
    rules.append("default_backend shared")
    return proxies.haproxy_with(directory, port, rules, backends)


def _backend(name, engines, cap, sticky):
    lines = [f"server s{engine.port} {proxies.LOOPBACK}:{engine.port} maxconn {cap}" for engine in engines]
    if sticky:
        lines += ["stick-table type string len 64 size 10k", "stick on req.hdr(x-session)"]
    return f"backend {name}\n" + "".join(f"    {line}\n" for line in lines)
