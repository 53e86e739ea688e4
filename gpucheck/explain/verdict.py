"""From the evidence to findings: the root cause, what only followed, and what is harmless."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpucheck.explain.advice import ADVICE
from gpucheck.explain.evidence import Evidence
from gpucheck.explain.rank_causes import by_the_clock, line_up
from gpucheck.explain.ranks import stalls
from gpucheck.explain.scanner import Scanner, Sighting
from gpucheck.explain.suspect import Strength, Suspect
from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding, Status

_LINES_QUOTED = 6
_HOSTS_IN_A_COMMAND = 16


def explain(scanner: Scanner) -> list[Finding]:
    evidence = Evidence(scanner)
    suspects, errors = _merged(line_up(evidence)), _unexplained(evidence)
    root = next((own for own in suspects if _accounts_for(own, errors, evidence)), None)
    if root is None and errors:
        findings, told = [_unrecognised(errors, evidence)], errors[:1]
    else:
        findings = [_finding(root, "fail", evidence)] if root else []
        told = root.shown_by if root else []
    for own in suspects:
        is_apart = not {one.order for one in own.shown_by} & {one.order for one in told}
        is_shaky = own.strength in (Strength.WEAK, Strength.VICTIM) or (
            own.is_inferred and own.strength != Strength.ASIDE
        )
        if own is not root and is_apart and not is_shaky:
            findings.append(_finding(own, "warn", evidence))
            told = told + own.shown_by
    if root and root.strength != Strength.ASIDE:
        findings += _consequences(evidence, told)
    return findings + list(_harmless(evidence))


def root_cause_in(log: bytes, name: str, first_line: int) -> Finding | None:
    (scanner := Scanner()).scan(name, [log], first_line)
    roots = (own for own in explain(scanner) if own.status == "fail")
    return next((own for own in roots if own.id != Cause.PEER_DIED), None)


def _merged(suspects: list[Suspect]) -> list[Suspect]:
    """One for each cause: the strongest, filled out from the rest."""
    merged: dict[Cause, Suspect] = {}
    for own in suspects:
        if (first := merged.setdefault(own.cause, own)) is not own:
            first.shown_by = first.shown_by + own.shown_by
            if own.strength == first.strength or not first.hosts:
                first.hosts = list(dict.fromkeys(first.hosts + own.hosts))
            first.detail, first.fix = first.detail or own.detail, first.fix or own.fix
    return list(merged.values())


def _unexplained(evidence: Evidence) -> list[Sighting]:
    """Lines that show a failure and name no known cause, the most telling first."""
    symptoms = evidence.of_role("symptom")
    kills = evidence.showing("killed")
    doubts = [own for own in evidence.doubts() if not own.signature.cause]
    own_errors = by_the_clock(evidence.of_role("error"), lambda own: own)
    errors = own_errors + kills + [own for own in symptoms if own not in kills]
    return errors + doubts + evidence.of_role("aftermath") + stalls(evidence)[-1:]


def _accounts_for(suspect: Suspect, errors: list[Sighting], evidence: Evidence) -> bool:
    if suspect.strength == Strength.ASIDE:
        return all(own.signature.role == "doubt" for own in errors)
    own_errors = [own for own in errors if own.signature.role == "error"]
    if suspect.strength > Strength.WEAK:
        failed_at = suspect.failed_at
        is_late = any(
            own.file == failed_at.file and own.line < failed_at.line for own in own_errors
        )
        return not (suspect.is_inferred and is_late)
    # An error of the program's own may be why its peers could not go on.
    victims = {evidence.speaker_of(own) for own in suspect.shown_by}
    if suspect.strength == Strength.VICTIM:
        # These logs do say how the peer went, or that it had stopped answering before.
        is_told = any(
            not suspect.hosts or evidence.host_of(own) in (None, *suspect.hosts)
            for own in evidence.showing("killed")
        )
        if is_told or any(own.order < suspect.order for own in evidence.showing("hang")):
            return False
    return not any(
        own.order < suspect.order or _is_elsewhere(own, victims, evidence) for own in own_errors
    )


def _is_elsewhere(error: Sighting, victims: set[object], evidence: Evidence) -> bool:
    speaker = evidence.speaker_of(error)
    is_known = speaker != error.file or error.file not in victims
    return is_known and speaker not in victims and any(type(v) is type(speaker) for v in victims)


def _finding(suspect: Suspect, status: Status, evidence: Evidence) -> Finding:
    meaning, fix = ADVICE[suspect.cause]
    summary = meaning + f": {suspect.detail}" * bool(suspect.detail)
    is_own = suspect.cause != Cause.PEER_DIED
    summary += _ranks(
        own for own in suspect.shown_by if is_own and _is_blamed(own, suspect, evidence)
    )
    fix = suspect.fix or fix
    if len(suspect.hosts) == 1:
        fix = fix.replace("=HOST", f"={suspect.hosts[0]}").replace(
            " HOST ", f" {suspect.hosts[0]} "
        )
    others = [cause for cause in suspect.alternatives if cause != suspect.cause]
    if others:
        summary += f". The log does not rule out {' or '.join(others)}"
        summary += f"; to settle it, run: {_settling_command(evidence, suspect.hosts)}"
    quotes = _quotes(suspect.shown_by)
    return Finding(suspect.cause, status, suspect.hosts, summary, quotes, fix, alternatives=others)


def _is_blamed(sighting: Sighting, suspect: Suspect, evidence: Evidence) -> bool:
    is_the_fault = sighting.signature.role != "fact" and sighting.signature.blames == "speaker"
    is_there = not suspect.hosts or evidence.host_of(sighting) in suspect.hosts
    return (
        is_the_fault
        and is_there
        and "peer" not in sighting.groups
        and sighting.signature.cause is not None
    )


def _unrecognised(errors: list[Sighting], evidence: Evidence) -> Finding:
    first, others = errors[0], errors[0].signature.alternatives
    if first.signature.role == "fact":
        summary = (
            "the log ends before the job's first result, with no error: it hung, or was cut off"
        )
    else:
        summary = f"the job failed, and gpucheck does not know why{_ranks([first])}: {first.text}"
    fix = "Start from the first line above"
    if first.signature.role != "error":
        command = _settling_command(evidence, [])
        fix = f"{command}   # and explain every rank's log, with NCCL_DEBUG=INFO, and `dmesg -T`"
    if others:
        summary += f" (this can be {', '.join(others)})"
    # Who printed a timeout or a broken connection was only waiting.
    is_own = first.signature.role == "error" or "killed" in first.signature.signs
    hosts = evidence.hosts_of([first]) if is_own else []
    quotes = _quotes([first, *sorted(errors, key=lambda own: own.order)])
    return Finding(Cause.UNRECOGNISED, "unknown", hosts, summary, quotes, fix, alternatives=others)


def _consequences(evidence: Evidence, told: list[Sighting]) -> Iterator[Finding]:
    places = {(own.file, own.line) for own in told}
    later = evidence.of_role("weak", "likely", "symptom", "aftermath", "error") + evidence.doubts()
    rest = [
        own for own in later if (own.file, own.line) not in places and "Traceback" not in own.text
    ]
    if rest:
        summary = "these errors most likely only followed from it"
        rest.sort(key=lambda own: (own.signature.role in ("aftermath", "doubt"), own.order))
        yield Finding(Cause.CONSEQUENCE, "skip", [], summary, _quotes(rest))


def _harmless(evidence: Evidence) -> Iterator[Finding]:
    by_note = defaultdict(list)
    doubts = set(evidence.doubts())
    for own in evidence.of_role("harmless") + evidence.survived:
        if own not in doubts:
            by_note[own.signature.note or "the job went on after these"].append(own)
    for note, shown in by_note.items():
        yield Finding(Cause.HARMLESS, "skip", [], note, _quotes(shown, limit=2))


def _settling_command(evidence: Evidence, blamed: list[str]) -> str:
    hosts = list(dict.fromkeys(evidence.hosts() + blamed))
    if 0 < len(hosts) <= _HOSTS_IN_A_COMMAND and all(own.isascii() for own in hosts):
        return f"gpucheck preflight --hosts {','.join(hosts)}"
    return "gpucheck preflight --hostfile HOSTS"


def _ranks(sightings: Iterable[Sighting]) -> str:
    origins = [own.origin for own in sightings]
    ranks = sorted({own.rank for own in origins if own.rank is not None})
    tasks = sorted({own.task for own in origins if own.task is not None})
    word, numbers = ("rank", ranks) if ranks else ("task", tasks)
    listed = ", ".join(map(str, numbers[:8])) + ", ..." * (len(numbers) > 8)
    return f" ({word}{'s' * (len(numbers) > 1)} {listed})" if numbers else ""


def _quotes(sightings: Iterable[Sighting], limit: int = _LINES_QUOTED) -> list[str]:
    return list(dict.fromkeys(own.quote for own in sightings))[:limit]
