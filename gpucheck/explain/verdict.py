"""Turns the evidence into findings: the root cause, what only followed, and what is harmless."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpucheck.explain.evidence import Evidence
from gpucheck.explain.rank_causes import in_time_order, rank_causes
from gpucheck.explain.ranks import stalls
from gpucheck.explain.scanner import Scanner, Sighting
from gpucheck.explain.suspect import Strength, Suspect
from gpucheck.model.causes import Cause
from gpucheck.model.findings import Finding, Status

_LINES_QUOTED = 6
_HOSTS_IN_A_COMMAND = 16


def explain(scanner: Scanner) -> list[Finding]:
    evidence = Evidence(scanner)
    suspects, errors = _merged(rank_causes(evidence)), _unexplained(evidence)
    root = next(filter(lambda suspect: _accounts_for(suspect, errors, evidence), suspects), None)
    if root is None and errors:
        findings, told = [_unrecognised(errors, evidence)], errors[:1]
    else:
        findings = [_finding(root, "fail", evidence)] if root else []
        told = root.shown_by if root else []
    for suspect in suspects:
        is_apart = not {line.order for line in suspect.shown_by} & {line.order for line in told}
        is_shaky = suspect.strength in (Strength.WEAK, Strength.VICTIM) or (
            suspect.is_inferred and suspect.strength != Strength.ASIDE
        )
        if suspect is not root and is_apart and not is_shaky:
            findings.append(_finding(suspect, "warn", evidence))
            told = told + suspect.shown_by
    if root and root.strength != Strength.ASIDE:
        findings += _consequences(evidence, told)
    return findings + list(_harmless(evidence))


def root_cause_in(log: bytes, name: str, first_line: int) -> Finding | None:
    (scanner := Scanner()).scan(name, [log], first_line)
    roots = (finding for finding in explain(scanner) if finding.status == "fail")
    return next((finding for finding in roots if finding.id != Cause.PEER_DIED), None)


def _merged(suspects: list[Suspect]) -> list[Suspect]:
    """Keep the strongest suspect of each cause, and add the others' lines and hosts to it."""
    merged: dict[Cause, Suspect] = {}
    for suspect in suspects:
        if (first := merged.setdefault(suspect.cause, suspect)) is not suspect:
            first.shown_by = first.shown_by + suspect.shown_by
            if suspect.strength == first.strength or not first.hosts:
                first.hosts = list(dict.fromkeys(first.hosts + suspect.hosts))
            first.detail, first.fix = first.detail or suspect.detail, first.fix or suspect.fix
    return list(merged.values())


def _unexplained(evidence: Evidence) -> list[Sighting]:
    """Give the lines that show a failure and name no known cause, the most telling first."""
    symptoms = evidence.of_role("symptom")
    kills = evidence.showing("killed")
    doubts = [line for line in evidence.doubts() if not line.signature.cause]
    raised = in_time_order(evidence.of_role("error"), lambda line: line)
    errors = raised + kills + [line for line in symptoms if line not in kills]
    return errors + doubts + evidence.of_role("aftermath") + stalls(evidence)[-1:]


def _accounts_for(suspect: Suspect, errors: list[Sighting], evidence: Evidence) -> bool:
    """Whether the suspect can be the root cause, given the errors that no cause explains."""
    if suspect.strength == Strength.ASIDE:
        return all(line.signature.role == "doubt" for line in errors)
    raised = [line for line in errors if line.signature.role == "error"]
    if suspect.strength > Strength.WEAK:
        failed_at = suspect.failed_at
        in_its_file = (line for line in raised if line.file == failed_at.file)
        is_late = any(line.number < failed_at.number for line in in_its_file)
        return not (suspect.is_inferred and is_late)
    # An error of the program's own may be why its peers could not go on.
    victims = {evidence.speaker_of(line) for line in suspect.shown_by}
    if suspect.strength == Strength.VICTIM:
        # These logs do say how the peer went, or that it had stopped answering before.
        is_told = any(
            not suspect.hosts or evidence.host_of(line) in (None, *suspect.hosts)
            for line in evidence.showing("killed")
        )
        if is_told or any(line.order < suspect.order for line in evidence.showing("hang")):
            return False
    return not any(
        line.order < suspect.order or _is_elsewhere(line, victims, evidence) for line in raised
    )


def _is_elsewhere(error: Sighting, victims: set[object], evidence: Evidence) -> bool:
    speaker = evidence.speaker_of(error)
    is_known = speaker != error.file or error.file not in victims
    return is_known and speaker not in victims and any(type(v) is type(speaker) for v in victims)


def _finding(suspect: Suspect, status: Status, evidence: Evidence) -> Finding:
    summary = ": ".join(filter(None, [suspect.cause.about.title, suspect.detail]))
    if suspect.cause != Cause.PEER_DIED:
        summary += _ranks(line for line in suspect.shown_by if _is_blamed(line, suspect, evidence))
    fix = suspect.fix or suspect.cause.about.fix
    if len(suspect.hosts) == 1:
        (host,) = suspect.hosts
        fix = fix.replace("=HOST", f"={host}").replace(" HOST ", f" {host} ")
    others = [cause for cause in suspect.alternatives if cause != suspect.cause]
    if others:
        summary += f". The log does not rule out {' or '.join(others)}"
        summary += f"; to settle it, run: {_settling_command(evidence, suspect.hosts)}"
    quotes = _quotes(suspect.shown_by)
    return Finding(suspect.cause, status, suspect.hosts, summary, quotes, fix, alternatives=others)


def _is_blamed(sighting: Sighting, suspect: Suspect, evidence: Evidence) -> bool:
    signature = sighting.signature
    is_the_fault = signature.role != "fact" and signature.blames == "speaker"
    is_there = not suspect.hosts or evidence.host_of(sighting) in suspect.hosts
    return is_the_fault and is_there and "peer" not in sighting.groups and bool(signature.cause)


def _unrecognised(errors: list[Sighting], evidence: Evidence) -> Finding:
    first, others = errors[0], errors[0].signature.alternatives
    if first.signature.role == "fact":
        summary = "the log ends before the job's first result, with no error: "
        summary += "it hung, or was cut off"
    else:
        summary = f"the job failed, and gpucheck does not know why{_ranks([first])}: {first.text}"
    fix = "Start from the first line above"
    if first.signature.role != "error":
        command = _settling_command(evidence, [])
        fix = f"{command}   # and explain every rank's log, with NCCL_DEBUG=INFO, and `dmesg -T`"
    if others:
        summary += f" (this can be {', '.join(others)})"
    # A rank that printed a timeout or a broken connection was only waiting.
    is_at_fault = first.signature.role == "error" or "killed" in first.signature.signs
    hosts = evidence.hosts_of([first]) if is_at_fault else []
    quotes = _quotes([first, *sorted(errors, key=lambda line: line.order)])
    return Finding(Cause.UNRECOGNISED, "unknown", hosts, summary, quotes, fix, alternatives=others)


def _consequences(evidence: Evidence, told: list[Sighting]) -> Iterator[Finding]:
    places = {(line.file, line.number) for line in told}
    later = evidence.of_role("weak", "likely", "symptom", "aftermath", "error") + evidence.doubts()
    untold = (line for line in later if (line.file, line.number) not in places)
    if rest := [line for line in untold if "Traceback" not in line.text]:
        summary = "these errors most likely only followed from it"
        rest.sort(key=lambda line: (line.signature.role in ("aftermath", "doubt"), line.order))
        yield Finding(Cause.CONSEQUENCE, "skip", [], summary, _quotes(rest))


def _harmless(evidence: Evidence) -> Iterator[Finding]:
    by_note = defaultdict(list)
    doubts = set(evidence.doubts())
    for line in evidence.of_role("harmless") + evidence.survived:
        if line not in doubts:
            by_note[line.signature.note or "the job went on after these"].append(line)
    for note, shown in by_note.items():
        yield Finding(Cause.HARMLESS, "skip", [], note, _quotes(shown, limit=2), subject=note)


def _settling_command(evidence: Evidence, blamed: list[str]) -> str:
    hosts = list(dict.fromkeys(evidence.hosts() + blamed))
    if 0 < len(hosts) <= _HOSTS_IN_A_COMMAND and all(host.isascii() for host in hosts):
        return f"gpucheck preflight --hosts {','.join(hosts)}"
    return "gpucheck preflight --hostfile HOSTS"


def _ranks(sightings: Iterable[Sighting]) -> str:
    origins = [origin.origin for origin in sightings]
    ranks = sorted({origin.rank for origin in origins if origin.rank is not None})
    tasks = sorted({origin.task for origin in origins if origin.task is not None})
    word, numbers = ("rank", ranks) if ranks else ("task", tasks)
    listed = ", ".join(map(str, numbers[:8])) + ", ..." * (len(numbers) > 8)
    return f" ({word}{'s' * (len(numbers) > 1)} {listed})" if numbers else ""


def _quotes(sightings: Iterable[Sighting], limit: int = _LINES_QUOTED) -> list[str]:
    return list(dict.fromkeys(line.quote for line in sightings))[:limit]
