"""Every suspect that the logs give, the strongest first."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from gpucheck.explain import interfaces, ordinals, ranks, rdma
from gpucheck.explain.catalogue import Signature
from gpucheck.explain.evidence import Evidence
from gpucheck.explain.recovered_errors import HARDWARE
from gpucheck.explain.scanner import Sighting
from gpucheck.explain.suspect import Strength, Suspect
from gpucheck.model.causes import Cause
from gpucheck.model.xid import parse_xid

T = TypeVar("T")

_STRENGTHS = {"cause": Strength.CERTAIN, "likely": Strength.LIKELY, "weak": Strength.WEAK}
_CLOCK = re.compile(r"(?:(\d\d)[-/]?(\d\d)[ T_:])?(?<![\d.])(\d\d:\d\d:\d\d)(?![\d:])")


def line_up(evidence: Evidence) -> list[Suspect]:
    stalls = ranks.stalls(evidence)
    # What was worked out comes first, so that it wins over a single line of the same strength.
    inferred = [
        *rdma.unlike_mtus(evidence, stalls),
        *rdma.sockets_beside_rdma(evidence),
        *interfaces.wrong_interface(evidence, stalls),
        *interfaces.setting_matched_nothing(evidence),
        *ranks.unlike_versions(evidence),
        *ranks.unlike_collectives(evidence),
        *rdma.unroutable_gid(evidence),
        *ranks.hung_over_p2p(evidence, stalls),
        *ranks.all_rank_zero(evidence),
        *rdma.gpudirect_off(evidence),
    ]
    suspects = [replace(own, is_inferred=True) for own in inferred]
    suspects += [*ordinals.invalid_ordinal(evidence), *_from_kernel(evidence)]
    suspects += [*_mostly_taken(evidence), *_from_lines(evidence, stalls), *_victims(evidence)]
    suspects.sort(key=lambda own: (-own.strength, own.order))
    tied = [own for own in suspects if own.strength == suspects[0].strength]
    return by_the_clock(tied, lambda own: own.failed_at) + suspects[len(tied) :]


def by_the_clock(items: list[T], line_of: Callable[[T], Sighting]) -> list[T]:
    """The order in which files were given says nothing of which error came first."""
    lines = list(map(line_of, items))
    clocks = [found.groups() for own in lines if (found := _CLOCK.search(own.text))]
    if len({own.file for own in lines}) < 2 or len(clocks) < len(items):
        return items
    times = clocks if all(map(all, clocks)) else [own[-1:] for own in clocks]
    return [items[i] for i in sorted(range(len(items)), key=times.__getitem__)]


def _from_lines(evidence: Evidence, stalls: list[Sighting]) -> Iterator[Suspect]:
    grouped: defaultdict[Signature, list[Sighting]] = defaultdict(list)
    for sighting in evidence.of_role("cause", "likely", "weak", "clue"):
        grouped[sighting.signature].append(sighting)
    for signature, shown in grouped.items():
        assert signature.cause is not None
        hosts, strength = _blamed(evidence, shown), _STRENGTHS.get(signature.role, Strength.LIKELY)
        if signature.role == "clue":
            explained = evidence.showing(*signature.explains) + stalls * (
                "hang" in signature.explains
            )
            if not explained:
                # The job may have hung after NCCL's warning, with no timeout to say so.
                if not (shown := [own for own in evidence.doubts() if own.signature is signature]):
                    continue
                strength = Strength.WEAK
            shown = shown + explained[:1]
        elif strength == Strength.CERTAIN and signature.cause in HARDWARE:
            strength = Strength.HARDWARE
        yield Suspect(signature.cause, strength, shown, hosts, signature.alternatives)


def _blamed(evidence: Evidence, shown: list[Sighting]) -> list[str]:
    signature = shown[0].signature
    if signature.blames == "nobody":
        return []
    named = evidence.hosts_of(own for own in shown if "host" in own.groups)
    if signature.blames == "named":
        return named
    if signature.blames == "unreached":
        return named or evidence.hosts_of(evidence.named("unreached"))
    peers = list(dict.fromkeys(filter(None, map(evidence.peer_of, shown))))
    # A line about a connection that names no peer is not about the host that printed it.
    return peers if peers or {"connect"} & {*signature.signs} else evidence.hosts_of(shown)


def _from_kernel(evidence: Evidence) -> Iterator[Suspect]:
    for sighting in evidence.named("xid"):
        if (xid := parse_xid(sighting.text)) and xid.kind.status == "fail":
            # A call for recovery follows the Xid that says what went wrong.
            is_specific = xid.kind.cause in HARDWARE
            cause = xid.kind.cause if is_specific else Cause.GPU_LOST
            yield Suspect(
                cause,
                Strength.HARDWARE if is_specific else Strength.CERTAIN,
                [sighting],
                evidence.hosts_of([sighting]),
                detail=f"Xid {xid.number} on {xid.bus}, {xid.kind.meaning}",
            )


def _mostly_taken(evidence: Evidence) -> Iterator[Suspect]:
    """Half of a GPU, gone before the job allocated anything, is not the driver's overhead."""
    measured = (own for own in evidence.named("memory-taken") if own.value)
    if shown := [own for own in measured if 2 * float(own.value) < float(own.groups["size"])]:
        detail = f"{shown[0].value} of {shown[0].groups['size']} GiB was free at the start"
        hosts = evidence.hosts_of(shown)
        yield Suspect(Cause.GPU_BUSY, Strength.CERTAIN, shown, hosts, detail=detail)


def _victims(evidence: Evidence) -> Iterator[Suspect]:
    shown = evidence.named("peer-closed") + [
        o for o in evidence.doubts() if o.signature.cause == Cause.PEER_DIED
    ]
    if shown:
        peers = list(dict.fromkeys(filter(None, map(evidence.peer_of, shown))))
        # One that complained of another was itself a victim.
        victims = evidence.hosts_of(
            own for own in shown if evidence.peer_of(own) not in (None, evidence.host_of(own))
        )
        first = [peer for peer in peers if peer not in victims]
        yield Suspect(Cause.PEER_DIED, Strength.VICTIM, shown, first)
