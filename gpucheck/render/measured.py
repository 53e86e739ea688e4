"""The lines above the verdict: measured speeds, and where the run left its files."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpucheck.model.report import EXIT_BAD_INPUT, EXIT_PASSED, Report
from gpucheck.model.training import Site
from gpucheck.model.trial import Figures
from gpucheck.model.units import counted

_SITES_SHOWN = 32


def measured_lines(report: Report) -> Iterator[str]:
    if (training := report.training) and training.output_dir:
        yield from map(_site_line, training.sites[:_SITES_SHOWN])
        yield f"The run's folder: {training.output_dir}"
        if report.exit_code not in (EXIT_PASSED, EXIT_BAD_INPUT) and training.checkpoint_round:
            last = f"{training.unit} {training.checkpoint_round}"
            yield f"--resume goes on from the checkpoint of {last}."
    if report.slurm_exclude:
        yield f"For the next submission: --exclude={report.slurm_exclude}"
    if report.log_file:
        yield f"The failed job's output: {report.log_file}"
    by_model: defaultdict[str | None, dict[str, Figures]] = defaultdict(dict)
    for host in report.hosts:
        models = {gpu.uuid: gpu.name for gpu in host.facts.gpus} if host.facts else {}
        for trial in host.trials:
            if trial.figures:
                by_model[models.get(trial.uuid)][trial.uuid] = trial.figures
    for model, by_uuid in by_model.items():
        figures = by_uuid.values()
        yield (
            f"{len(figures)} x {model or 'GPU'}: "
            f"{_span(gpu.matmul_tflop_s for gpu in figures)} TFLOP/s in float32, "
            f"memory {_span(gpu.memory_gb_s for gpu in figures)} GB/s, "
            f"from the host {_span(gpu.host_to_device_gb_s for gpu in figures)} GB/s"
        )
    for network in report.networks:
        if network.hops:
            yield f"TCP on {network.name}: {_span(hop.gbit_s for hop in network.hops)} Gb/s"
    if speeds := [pair.busbw_gb_s for pair in report.pairs if pair.busbw_gb_s is not None]:
        yield f"All-reduce in {counted(len(speeds), 'pair')} of hosts: {_span(speeds)} GB/s"


def _site_line(site: Site) -> str:
    parts = [f"{site.rows:,} rows on {site.gpu or 'CPUs'}"]
    if site.pushes is not None:
        late = f" and {site.late_pushes:,} late" if site.late_pushes else ""
        parts.append(f"pushes: {site.pushes:,} used{late}, done after {site.finished_s:.1f} s")
    return f"Site {site.name} ({site.host}): {'; '.join(parts)}"


def _span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    ends = (
        f"{value:.3g}" if value < 1000 else f"{value:.0f}" for value in (ordered[0], ordered[-1])
    )
    return " to ".join(dict.fromkeys(ends))
