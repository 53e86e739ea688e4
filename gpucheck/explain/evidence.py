"""All that the logs show, with each line's host worked out from the other lines."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from ipaddress import ip_address
from typing import NamedTuple

from gpucheck.explain.catalogue import Role, Sign
from gpucheck.explain.recovered_errors import Survival
from gpucheck.explain.scanner import Scanner, Sighting

_ENDPOINT = re.compile(r"(?:\[\d+\]|\s|^)([\w.@-]+):([0-9a-f.:]+)(?:%[\w.-]+)?<\d+>")
_NOT_A_HOST = re.compile(
    r"(python|pip|mlx|cuda|gpu|rank|step|epoch|iter|ib|eth|en[ops]|docker|virbr|wg|bond|c10|sha|md|top)[\d._-]*\w?"
    r"|\d+|.*[A-Z].*|.*\.(py|sh|cc|so)\b.*|.*_.*"
)
_SHARED = re.compile(r"Per user-direction|srun:|<std(out|err)>|JobError: ")
_MOST_RANKS_OF_ONE_HOST = 8


class Endpoint(NamedTuple):
    interface: str
    address: str


def endpoints_in(sighting: Sighting) -> list[Endpoint]:
    found = (Endpoint(*own) for own in _ENDPOINT.findall(sighting.value))
    return [own for own in found if is_address(own.address)]


def is_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return True


def is_loopback(name: str) -> bool:
    return name.startswith(("127.", "localhost")) or name == "::1"


class Evidence:
    def __init__(self, scanner: Scanner) -> None:
        self._survival, self.last_lines = Survival(scanner.sightings), scanner.last_lines
        self.all: list[Sighting] = []
        self.survived: list[Sighting] = []
        for own in scanner.sightings:
            is_past = own.signature.role not in ("harmless", "clue") and self._survival.outlived(
                own
            )
            (self.survived if is_past else self.all).append(own)
        self._by_name: defaultdict[str, list[Sighting]] = defaultdict(list)
        for sighting in self.all:
            self._by_name[sighting.signature.name].append(sighting)
        self._world_size = max((int(own.value) for own in self.named("world")), default=0)
        self._labels = Counter(own.origin.label for own in self.all)
        self._known = {own.origin.host for own in self.all} | {
            own.groups.get(key) for own in self.all for key in ("host", "peer")
        }
        self._aliases: defaultdict[object, set[str]] = defaultdict(set)
        for sighting in self.all:
            self._learn_from(sighting)
        self._learn_from_summaries()
        for name in filter(None, self._known):
            if (
                not is_address(name)
                and name != (short := name.partition(".")[0])
                and short in self._known
            ):
                self._aliases[name] = {short}

    def named(self, *names: str) -> list[Sighting]:
        return [sighting for name in names for sighting in self._by_name.get(name, [])]

    def of_role(self, *roles: Role) -> list[Sighting]:
        return [own for own in self.all if own.signature.role in roles]

    def doubts(self) -> list[Sighting]:
        """With warnings and retries that the job is not seen to have got past."""
        warned = [own for own in self.of_role("clue") if "NCCL WARN" in own.text]
        unsettled = (o for o in warned + self.named("recovered") if not self._survival.outlived(o))
        return [*self.of_role("doubt"), *unsettled]

    def showing(self, *signs: Sign) -> list[Sighting]:
        return [own for own in self.all if set(signs) & set(own.signature.signs)]

    def hosts(self) -> list[str]:
        """Those that the job is known to have run on."""
        own_words = self.named("bootstrap", "sockets", "hcas", "network", "tests-rank", "channel")
        return self.hosts_of(own_words + self.named("summary-host"))

    def hosts_of(self, sightings: Iterable[Sighting]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(self.host_of, sightings))))

    def by_host(self, *names: str) -> dict[str, list[Sighting]]:
        grouped = defaultdict(list)
        for sighting in self.named(*names):
            if host := self.host_of(sighting):
                grouped[host].append(sighting)
        return grouped

    def host_of(self, sighting: Sighting) -> str | None:
        if host := self._stated_host(sighting):
            return self._only(host) or host
        origin, file = sighting.origin, sighting.file
        keys = [("task", origin.task), (file, "rank", origin.rank), ("rank", origin.rank)]
        if host := next(filter(None, map(self._only, keys)), None):
            return host
        # Under mpirun or srun, a line with no prefix may be from a host that never gave its name.
        is_alone = origin.task is None and (file, "shared") not in self._aliases
        if self._world_size > _MOST_RANKS_OF_ONE_HOST or self.named("many-hosts"):
            is_alone = is_alone and (file, "torchrun") in self._aliases
        return self._only((file, "speakers")) if is_alone else None

    def peer_of(self, sighting: Sighting) -> str | None:
        if (peer := sighting.groups.get("peer", "").removeprefix("::ffff:")) and is_loopback(peer):
            return self.host_of(sighting)
        return self._only(peer) or peer or None

    def speaker_of(self, sighting: Sighting) -> object:
        """Tells processes apart as finely as the log allows."""
        origin = sighting.origin
        rank = origin.task if origin.rank is None else origin.rank
        return (self.host_of(sighting) or sighting.file) if rank is None else rank

    def _stated_host(self, sighting: Sighting) -> str | None:
        if host := sighting.groups.get("host") or sighting.origin.host:
            return None if host.startswith("127.") else host
        return label if (label := sighting.origin.label) and self._is_host(label) else None

    def _is_host(self, label: str) -> bool:
        has_digit = any(map(str.isdigit, label))
        looks_so = is_address(label) or (
            has_digit and self._labels[label] > 1 and not _NOT_A_HOST.fullmatch(label)
        )
        return label in self._known or looks_so

    def _only(self, key: object) -> str | None:
        hosts = self._aliases.get(key, ())
        return next(iter(hosts)) if len(hosts) == 1 else None

    def _learn_from(self, sighting: Sighting) -> None:
        origin, groups, file = sighting.origin, sighting.groups, sighting.file
        name, host = sighting.signature.name, self._stated_host(sighting)
        if name == "launch" or _SHARED.search(sighting.text):
            self._aliases[file, "shared"] = set()
        if host is None or (sighting.signature.blames != "speaker" and "host" in groups):
            return
        rank = int(groups["rank"]) if "rank" in groups else origin.rank
        if "member" in groups and int(sighting.value) == self._world_size and rank is None:
            rank = int(groups["member"])  # in a smaller communicator, it would be another number
        task = int(groups["task"]) if "task" in groups else origin.task
        keys: list[object] = [] if name == "address" else [(file, "speakers")]
        keys += [("rank", rank), (file, "rank", rank)] * (rank is not None)
        keys += [("task", task)] * (task is not None)
        keys += [own.address for own in endpoints_in(sighting)]
        keys += [sighting.value] * (name == "address")
        if origin.label and origin.label != host and self._is_host(origin.label):
            keys.append(origin.label)
        for key in keys:
            self._aliases[key].add(host)

    def _learn_from_summaries(self) -> None:
        """torchrun names a failed rank on the line after its host, once for each host."""
        host = None
        for sighting in self.all:
            if sighting.signature.name == "summary-host":
                host = sighting.groups["host"]
                self._aliases[sighting.file, "torchrun"].add(host)
            elif sighting.signature.name == "summary-rank" and host:
                rank = int(sighting.groups["rank"])
                self._aliases["rank", rank].add(host)
                self._aliases[sighting.file, "rank", rank].add(host)
